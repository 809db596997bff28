// One box of the graph: a layer, a node, or an argument of the model. Text wraps, and the box grows.

const BOX = { width: 312, padding: 6, indent: 16 };
const STYLES = { title: { font: "600 13px", height: 20 }, remark: { font: "11.5px", height: 15 } };
const LONGEST = { title: 400, name: 90 };
const MOST_RESULTS = 2;

const pen = document.createElement("canvas").getContext("2d");
const typeface = getComputedStyle(document.body).fontFamily;
const widths = new Map();

function widthOf(text, style) {
  const key = `${style} ${text}`;
  if (!widths.has(key)) {
    pen.font = `${STYLES[style].font} ${typeface}`;
    widths.set(key, pen.measureText(text).width);
  }
  return widths.get(key);
}

// Lines break after a space or a separator, and inside a word only if it is wider than the box.
function wrapped(text, style) {
  const room = BOX.width - 2 * BOX.indent + 6;
  const words = visible(text).split(/(?<=[ /;_.×])/).filter(Boolean).flatMap((word) => (widthOf(word, style) > room ? [...word] : [word]));
  const rows = [];
  for (const word of words) {
    const width = widthOf(word, style);
    if (!rows.length || rows.at(-1).width + width > room) rows.push({ text: "", width: 0, style });
    rows.at(-1).text += word;
    rows.at(-1).width += width;
  }
  return rows;
}

const shapeOf = (tensor) => (tensor.shape ? tensor.shape.join("×") || "scalar" : "");
const briefType = (tensor) => `${tensor.container} ${tensor.dtype === "unknown" ? "" : tensor.dtype} ${shapeOf(tensor)}`.trim();

const partRows = (title, name, constants, noun) => [
  ...wrapped(head(title, LONGEST.title), "title"),
  ...wrapped(tail(name, LONGEST.name), "remark"),
  ...constants.flatMap((tensor) => wrapped(`${noun} ${briefType(tensor)}`, "remark")),
];

// What a box shows: its rows of text, its colour, its tooltip, and the tensors that leave it.
function looksOf(item) {
  if (item.kind === "port") {
    const rows = [...wrapped(tail(item.name, LONGEST.name), "title"), ...wrapped(`${item.role}, ${briefType(item)}`, "remark")];
    return { rows, results: [], tip: [`${item.role} ${head(item.name, 400)}`, typeOf(item)] };
  }
  if (item.kind === "layer") {
    const kernel = kernels[item.main];
    const others = item.kernels.length > 1 ? ` +${item.kernels.length - 1}` : "";
    const cost = item.cost ? `${spellCost(item.cost)}${profiled ? "" : " ops"}, ${percent(share(item))} · ` : "";
    const rows = item.parts.flatMap((part) => partRows(part.title, part.name, part.weights, "weights"));
    rows.push(...wrapped(`${cost}kernel #${kernel.position}${others}`, "remark"));
    const tip = [...kernelTip(kernel), ...item.results.slice(0, 8).map((x) => `${tail(x.name, 80)}: ${typeOf(x)}`)];
    return { rows, results: item.results, colour: colourOf(item), tip, target: kernel };
  }
  const constants = item.inputs.filter((x) => x.constant && x.shape?.length).slice(0, 3);
  const rows = partRows(item.operator, item.name, constants, "constant");
  const tip = [item.operator, head(item.name, 400), ...item.outputs.slice(0, 8).map(typeOf)];
  return { rows, results: item.outputs, colour: item.refused ? "var(--alarm)" : colourOf(item), tip, target: item };
}

function boxOf(item) {
  const looks = looksOf(item);
  const types = [...new Set(looks.results.map(briefType).filter(Boolean))];
  const labels = types.slice(0, MOST_RESULTS).map((type, n) => (n === MOST_RESULTS - 1 && types.length > MOST_RESULTS ? `${type}, …` : type));
  return { item, ...looks, labels, height: 2 * BOX.padding + sum(looks.rows, (row) => STYLES[row.style].height) };
}

const isSelected = (item) => item === state.selected || item === state.selected?.layer;

function drawBox({ item, x, y, turn, height, rows, labels, colour, tip, target }, legible) {
  const marks = {
    [item.kind]: true,
    selected: isSelected(item),
    related: (item.calls ?? item.fused)?.includes(state.selected),
    refused: item.refused,
    faded: state.query.length > 0 && !matches(item.words ?? item.name.toLowerCase()),
  };
  const weight = item.kind === "layer" ? item.cost / highestLayerCost : 0;
  let bottom = BOX.padding;
  const drawRow = ({ text, style }) => svg("text", { x: BOX.indent, y: (bottom += STYLES[style].height) - 4, class: style }, text);
  const drawLabel = (text, n) => svg("text", { x: BOX.width / 2 + 7, y: turn - y + 6 - 13 * (labels.length - n), class: "label" }, head(text, 60));
  return svg(
    "g",
    {
      class: ["box", ...Object.keys(marks).filter((mark) => marks[mark])].join(" "),
      transform: `translate(${x - BOX.width / 2},${y})`,
      tip: () => tip,
      onclick: target && (() => select(target)),
    },
    svg("rect", { class: "frame", width: BOX.width, height, rx: target ? 6 : 18 }),
    weight > 0 && svg("rect", { x: 1, y: 1, width: weight * (BOX.width - 2), height: height - 2, rx: 5, fill: colour, opacity: 0.16 }),
    colour && svg("rect", { x: 5, y: 7, width: legible ? 4 : 40, height: height - 14, rx: 2, fill: colour }),
    legible && [rows.map(drawRow), labels.map(drawLabel)],
  );
}
