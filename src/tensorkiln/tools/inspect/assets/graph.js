// The graph, of layers or of nodes. Only visible boxes and edges are created.

const PITCH = BOX.width + 24;
// An edge drops past the labels of its tensors, and then bends.
const GAP = { drop: 22, bend: 30 };
const MARGIN = 40;
const ZOOM = { least: 0.15, most: 2, step: 1.3, legible: 0.35 };

// Boxes and edges in pixels, from the grid that the layout gives. A rank is as high as its highest box.
function drawingOf(kind) {
  const { after, ranks, columns, lanes } = data.drawings[kind];
  const port = (role) => (each) => ({ kind: "port", role, ...each });
  const states = data.states.map(port("state"));
  const boxes = [...states, ...data.inputs.map(port("input")), ...shown[kind], ...data.outputs.map(port("output")), ...states].map(boxOf);
  const heights = [];
  boxes.forEach((box, n) => (heights[ranks[n]] = Math.max(heights[ranks[n]] ?? 0, box.height + (box.labels.length > 1 ? 13 : 0))));
  const tops = [MARGIN];
  for (const height of heights) tops.push(tops.at(-1) + height + GAP.drop + GAP.bend);
  const places = [0, ...columns.flatMap((column) => [column - 0.5, column + 0.8]), ...lanes.filter((lane) => lane !== null)];
  const left = smallest(places);
  const across = (column) => MARGIN + (column - left) * PITCH;
  boxes.forEach((box, n) => Object.assign(box, { x: across(columns[n]), y: tops[ranks[n]], turn: tops[ranks[n] + 1] - GAP.bend }));
  const edges = after.flatMap((sources, box) =>
    sources.map((source) => {
      const lane = ranks[box] - ranks[source] > 1 ? across(lanes[source]) : null;
      return { from: boxes[source], to: boxes[box], lane };
    }),
  );
  const width = across(largest(places)) + MARGIN;
  return { kind, boxes, edges, width, height: tops.at(-1), boxOf: new Map(boxes.map((box) => [box.item, box])) };
}

function edgePath({ from, to, lane }) {
  const bend = (x0, x1, y) => `V${y}C${x0},${y + GAP.bend * 0.7} ${x1},${y + GAP.bend * 0.1} ${x1},${y + GAP.bend}`;
  const route = lane === null ? bend(from.x, to.x, from.turn) : bend(from.x, lane, from.turn) + bend(lane, to.x, to.y - GAP.bend);
  return `M${from.x},${from.y + from.height}${route}m-3.5,-6l3.5,6l3.5,-6`;
}

// The minimap. A mark's length is proportional to its layer's cost.
function drawRuler(drawing) {
  const rows = 200;
  const marks = new Map();
  for (const { item, y, colour } of drawing.boxes) {
    const found = state.query.length > 0 && item.words && matches(item.words);
    const length = found || item.refused ? 2 : item.kind === "layer" ? item.cost / highestLayerCost : 0.15;
    const row = Math.floor((rows * y) / drawing.height);
    if (length > (marks.get(row)?.length ?? 0) && item.kind !== "port") marks.set(row, { length, colour, found });
  }
  const height = Math.max((rows * GAP.bend * 2) / drawing.height, 1);
  const drawMark = ([y, { length, colour, found }]) =>
    svg("rect", { y, width: clamp(length, 0.06, 1), height, fill: found ? "var(--ink)" : colour });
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
  const key = html("span", { class: "key" });
  const kinds = kernels.length ? ["layer", "node"] : ["node"];
  const switches = kinds.map((kind) => button(kind === "layer" ? "Layers" : "Nodes", () => (show(kind), follow())));
  const zoomers = [button("−", () => zoomBy(1 / ZOOM.step), "Zoom out"), button("+", () => zoomBy(ZOOM.step), "Zoom in")];
  const tools = html("div", { class: "tools" }, html("span", { class: "group" }, switches), html("span", { class: "group" }, zoomers), status, key);
  new ResizeObserver(() => drawing && resize()).observe(scroller);
  scroller.addEventListener("wheel", pinch, { passive: false });

  function show(kind) {
    drawing = drawings[kind] ??= drawingOf(kind);
    switches.forEach((each, position) => (each.ariaPressed = kinds[position] === kind));
    refill(key, legend(categories.filter(({ name }) => shown[kind].some((item) => item.category === name))));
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
    const crosses = (top, bottom) => bottom > y && top < y + height;
    const boxes = drawing.boxes.filter((box) => crosses(box.y, box.turn) && box.x + BOX.width > x && box.x - BOX.width < x + width);
    const edges = drawing.edges.filter((edge) => crosses(edge.from.y, edge.to.y));
    const touching = edges.filter((edge) => [edge.from.item, edge.to.item].some(isSelected));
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

  // Scrolls to the selection, or else to its layer.
  function follow() {
    const item = state.selected;
    const box = [item, item?.layer, ...(item?.fused ?? []), item?.calls?.[0]?.layer].map((each) => drawing.boxOf.get(each)).find(Boolean);
    const { x, y, width, height } = sight();
    const inSight = box && box.y > y && box.y + box.height < y + height && Math.abs(box.x - x - width / 2) < (width - BOX.width) / 2;
    if (box && !inSight) centre(box);
    draw();
  }

  const found = () => shown[drawing.kind].filter((item) => matches(item.words));

  function search() {
    const all = plural(shown[drawing.kind].length, drawing.kind);
    refill(status, state.query.length ? `${whole(found().length)} of ${all}; Enter goes to the next` : all);
    refill(ruler, drawRuler(drawing), thumb);
    draw();
  }

  function update() {
    const wanted = (state.selected?.layer ?? state.selected)?.kind;
    const kind = state.selected !== followed && kinds.includes(wanted) ? wanted : (drawing?.kind ?? kinds[0]);
    followed = state.selected;
    if (kind !== drawing?.kind) show(kind);
    follow();
  }

  function step(direction) {
    const choices = found();
    const next = choices.at((Math.max(choices.findIndex(isSelected), direction < 0 ? 0 : -1) + direction) % choices.length);
    return drawing.boxOf.get(next)?.target;
  }

  const element = html("div", { class: "graph" }, tools, html("div", { class: "stage" }, scroller, ruler));
  return { element, update, search: () => drawing && search(), step };
}
