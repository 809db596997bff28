// The graph, of kernels or of nodes. Only visible boxes and edges are created.

const BOX = { width: 232, height: 46 };
const PITCH = { x: 256, y: 78 };
const MARGIN = 40;
const ZOOM = { least: 0.15, most: 2, step: 1.3, legible: 0.35 };

// Boxes and edges in pixels, from the grid that the layout gives.
function drawingOf(kind) {
  const { after, ranks, columns, lanes } = data.drawings[kind];
  const port = (role) => (each) => ({ kind: "port", role, ...each });
  const states = data.states.map(port("state"));
  const things = [...states, ...data.inputs.map(port("input")), ...items[kind], ...data.outputs.map(port("output")), ...states];
  const reach = Math.max(largest(columns, Math.abs) + 0.5, largest(lanes, Math.abs), 0);
  const across = (column) => MARGIN + (reach + column) * PITCH.x;
  const boxes = things.map((item, box) => ({ item, x: across(columns[box]), y: MARGIN + ranks[box] * PITCH.y }));
  const edges = after.flatMap((sources, box) =>
    sources.map((source) => {
      const lane = ranks[box] - ranks[source] > 1 ? across(lanes[source]) : null;
      return { from: boxes[source], to: boxes[box], lane };
    }),
  );
  const height = Math.max(largest(boxes, (box) => box.y), 0) + BOX.height + MARGIN;
  return { kind, boxes, edges, width: 2 * across(0), height, boxOf: new Map(boxes.map((box) => [box.item, box])) };
}

function edgePath({ from, to, lane }) {
  const gap = PITCH.y - BOX.height;
  const bend = (x0, x1, y) => `C${x0},${y + gap * 0.6} ${x1},${y + gap * 0.4} ${x1},${y + gap}`;
  const start = `M${from.x},${from.y + BOX.height}`;
  if (lane === null) return start + bend(from.x, to.x, from.y + BOX.height);
  return `${start}${bend(from.x, lane, from.y + BOX.height)}V${to.y - gap}${bend(lane, to.x, to.y - gap)}`;
}

// The two lines of a box, its colour, and its tooltip.
function looksOf(item) {
  if (item.kind === "port") {
    return { title: tail(visible(item.name), 26), remark: typeOf(item), tip: [`${item.role} ${head(item.name, 200)}`, typeOf(item)] };
  }
  if (item.kind === "kernel") {
    const cost = item.cost ? ` · ${spellCost(item.cost)}${profiled ? "" : " ops"}` : "";
    return { title: item.title, remark: `#${item.position} ${item.schedule}${cost}`, colour: colourOf(item), tip: kernelTip(item) };
  }
  const main = item.calls.reduce((a, b) => (b.cost > a.cost ? b : a), item.calls[0]);
  const colour = item.refused ? "var(--alarm)" : colourOf(main);
  const tip = [item.operator, head(item.name, 200), ...item.outputs.slice(0, 4).map((x) => x.type)];
  return { title: item.operator, remark: tail(visible(item.name), 33), colour, tip };
}

function drawBox({ item, x, y }, legible) {
  const { title, remark, colour, tip } = looksOf(item);
  const marks = {
    [item.kind]: true,
    selected: item === state.selected,
    related: (item.calls ?? item.fused)?.includes(state.selected),
    refused: item.refused,
    faded: state.query.length > 0 && !matches(item.words ?? item.name.toLowerCase()),
  };
  const weight = item.kind === "kernel" ? item.cost / highestCost : 0;
  return svg(
    "g",
    {
      class: ["box", ...Object.keys(marks).filter((mark) => marks[mark])].join(" "),
      transform: `translate(${x - BOX.width / 2},${y})`,
      tip: () => tip,
      onclick: colour && (() => select(item)),
    },
    svg("rect", { class: "frame", ...BOX, rx: colour ? 6 : BOX.height / 2 }),
    weight > 0 && svg("rect", { x: 1, y: 1, width: weight * (BOX.width - 2), height: BOX.height - 2, rx: 5, fill: colour, opacity: 0.2 }),
    colour && svg("rect", { x: 5, y: 7, width: legible ? 4 : 30, height: BOX.height - 14, rx: 2, fill: colour }),
    // A nested <svg> clips the text, whose width depends on the font.
    legible &&
      svg(
        "svg",
        { x: 17, width: BOX.width - 21, height: BOX.height },
        svg("text", { y: 19, class: "title" }, head(visible(title), 25)),
        svg("text", { y: 36 }, head(visible(remark), 35)),
      ),
  );
}

// The minimap. A mark's length is proportional to its kernel's cost.
function drawRuler(drawing) {
  const rows = 200;
  const marks = new Map();
  for (const { item, y } of drawing.boxes) {
    const found = state.query.length > 0 && item.words && matches(item.words);
    const length = found || item.refused ? 2 : item.kind === "kernel" ? item.cost / highestCost : 0.15;
    const row = Math.floor((rows * y) / drawing.height);
    if (length > (marks.get(row)?.length ?? 0) && item.kind !== "port") marks.set(row, { length, item, found });
  }
  const height = Math.max((rows * BOX.height) / drawing.height, 1);
  const drawMark = ([y, { length, item, found }]) =>
    svg("rect", { y, width: clamp(length, 0.06, 1), height, fill: found ? "var(--ink)" : looksOf(item).colour });
  return svg("svg", { viewBox: `0 0 1 ${rows}`, preserveAspectRatio: "none" }, [...marks].map(drawMark));
}

function graph() {
  const drawings = {};
  let drawing = null;
  let zoom = 1;
  let followed = null;

  const canvas = svg("svg", { role: "img", "aria-label": "The model's graph" });
  const extent = html("div", { class: "extent" }, canvas);
  const scroller = html("div", { class: "scroller", tabindex: 0, onscroll: draw, onpointerdown: pan }, extent);
  const thumb = html("div", { class: "thumb" });
  const ruler = html("div", { class: "ruler", onpointerdown: seek, onpointermove: seek });
  const status = html("span", { class: "hint", role: "status" });
  const kinds = kernels.length ? ["kernel", "node"] : ["node"];
  const switches = kinds.map((kind) => button(kind === "kernel" ? "Kernels" : "Nodes", () => (show(kind), follow())));
  const zoomers = [button("−", () => zoomBy(1 / ZOOM.step), "Zoom out"), button("+", () => zoomBy(ZOOM.step), "Zoom in")];
  const tools = html("div", { class: "tools" }, html("span", { class: "group" }, switches), html("span", { class: "group" }, zoomers), status, legend());
  new ResizeObserver(() => drawing && resize()).observe(scroller);
  scroller.addEventListener("wheel", pinch, { passive: false });

  function show(kind) {
    drawing = drawings[kind] ??= drawingOf(kind);
    switches.forEach((each, position) => (each.ariaPressed = kinds[position] === kind));
    resize();
    centre({ x: drawing.width / 2, y: 0 });
    centre(drawing.boxes.find((box) => box.y === MARGIN) ?? { x: 0, y: 0 });
    search();
  }

  function resize() {
    extent.style.width = `${drawing.width * zoom}px`;
    extent.style.height = `${drawing.height * zoom}px`;
    draw();
  }

  // The visible part of the drawing. A narrow drawing is centred.
  function sight() {
    const [width, height] = [scroller.clientWidth / zoom, scroller.clientHeight / zoom];
    const x = width > drawing.width ? (drawing.width - width) / 2 : scroller.scrollLeft / zoom;
    return { x, y: scroller.scrollTop / zoom, width, height };
  }

  function draw() {
    const { x, y, width, height } = sight();
    const crosses = (top, bottom) => bottom + BOX.height > y && top < y + height;
    const boxes = drawing.boxes.filter((box) => crosses(box.y, box.y) && box.x + BOX.width > x && box.x - BOX.width < x + width);
    const edges = drawing.edges.filter((edge) => crosses(edge.from.y, edge.to.y));
    const touching = edges.filter((edge) => [edge.from.item, edge.to.item].includes(state.selected));
    const path = (some, kind) => svg("path", { class: kind, d: some.map(edgePath).join("") });
    furnish(canvas, { viewBox: `${x} ${y} ${width} ${height}`, width: width * zoom, height: height * zoom }, []);
    refill(canvas, path(edges, "edges"), path(touching, "edges selected"), boxes.map((box) => drawBox(box, zoom > ZOOM.legible)));
    furnish(thumb, { style: { top: `${(100 * y) / drawing.height}%`, height: `${(100 * height) / drawing.height}%` } }, []);
  }

  function centre({ x, y }) {
    scroller.scrollTo(x * zoom - scroller.clientWidth / 2, y * zoom - scroller.clientHeight / 2);
    draw();
  }

  function zoomBy(factor) {
    const { x, y, width, height } = sight();
    zoom = clamp(zoom * factor, ZOOM.least, ZOOM.most);
    resize();
    centre({ x: x + width / 2, y: y && y + height / 2 });
  }

  function pinch(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomBy(Math.exp(-clamp(event.deltaY, -40, 40) / 200));
  }

  function pan(start) {
    if (start.pointerType !== "mouse" || start.target !== canvas) return;
    const [left, top] = [scroller.scrollLeft + start.clientX, scroller.scrollTop + start.clientY];
    scroller.setPointerCapture(start.pointerId);
    scroller.onpointermove = (event) => scroller.scrollTo(left - event.clientX, top - event.clientY);
    scroller.onlostpointercapture = () => (scroller.onpointermove = null);
  }

  function seek(event) {
    if (!event.buttons) return;
    const { top, height } = ruler.getBoundingClientRect();
    const { x, width } = sight();
    ruler.setPointerCapture(event.pointerId);
    centre({ x: x + width / 2, y: (drawing.height * (event.clientY - top)) / height });
  }

  // Scrolls to the selection, or else to its kernel or nodes.
  function follow() {
    const item = state.selected;
    const box = [item, ...(item?.calls ?? item?.fused ?? [])].map((each) => drawing.boxOf.get(each)).find(Boolean);
    const { x, y, width, height } = sight();
    const inSight = box && box.y > y && box.y + BOX.height < y + height && Math.abs(box.x - x - width / 2) < (width - BOX.width) / 2;
    if (box && !inSight) centre(box);
    draw();
  }

  const found = () => items[drawing.kind].filter((item) => matches(item.words));

  function search() {
    const all = plural(items[drawing.kind].length, drawing.kind);
    refill(status, state.query.length ? `${whole(found().length)} of ${all}; Enter goes to the next` : all);
    refill(ruler, drawRuler(drawing), thumb);
    draw();
  }

  function update() {
    const fresh = state.selected !== followed && kinds.includes(state.selected?.kind);
    const kind = fresh ? state.selected.kind : (drawing?.kind ?? kinds[0]);
    followed = state.selected;
    if (kind !== drawing?.kind) show(kind);
    follow();
  }

  function step(direction) {
    const choices = found();
    return choices.at((Math.max(choices.indexOf(state.selected), direction < 0 ? 0 : -1) + direction) % choices.length);
  }

  const element = html("div", { class: "graph" }, tools, html("div", { class: "stage" }, scroller, ruler));
  return { element, update, search: () => drawing && search(), step };
}
