// The data, and what every view uses. Text reaches the page through `append` alone, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const { kernels, layers, nodes, buffers } = data;
const profiled = data.measure !== "operations";

/* Elements */

// Characters that would hide or reorder the text around them are escaped.
const visible = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function furnish(element, properties, children) {
  for (const [key, value] of Object.entries(properties)) {
    if (typeof value === "function") element[key] = value;
    else if (key === "style") for (const [name, x] of Object.entries(value)) element.style.setProperty(name, x);
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const html = (tag, properties = {}, ...children) => furnish(document.createElement(tag), properties, children);
const svg = (tag, properties = {}, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
const refill = (element, ...children) => (element.replaceChildren(), furnish(element, {}, children));
const lines = (text) => text.split("\n").map((line) => html("div", {}, line));
const card = (title, ...children) => html("section", { class: "card" }, html("h2", {}, title), children);
const hint = (...text) => html("p", { class: "hint" }, text);
const button = (label, onclick, name) => html("button", { onclick, "aria-label": name, title: name }, label);

function facts(pairs) {
  const known = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== "");
  return html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function meter(fraction, colour, text) {
  const bar = html("i", { style: { width: `${100 * clamp(fraction, 0, 1)}%`, background: colour } });
  return html("span", { class: "meter" }, html("span", {}, bar), html("b", {}, text));
}

/* Numbers and names */

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const sum = (list, value) => list.reduce((total, item) => total + value(item), 0);
const largest = (list, value = (x) => x) => list.reduce((most, item) => Math.max(most, value(item)), -Infinity);
const smallest = (list, value = (x) => x) => -largest(list, (item) => -value(item));
const whole = (number) => number.toLocaleString("en-US");
const rounded = (number) => whole(Number(number.toPrecision(3)));
const percent = (fraction) => `${(100 * fraction).toFixed(1)} %`;
const plural = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function scaled(number, base, units) {
  const step = clamp(Math.floor(Math.log(number) / Math.log(base) + 1e-9), 0, units.length - 1);
  return `${rounded(number / base ** step)} ${units[step]}`.trim();
}

const count = (number) => scaled(number, 1000, ["", "k", "M", "G", "T"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const duration = (seconds) => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const typeOf = (port) => `${port.container} ${port.dtype}${port.shape ? `[${port.shape.join(", ")}]` : ""}`.trim();

// Keep the end of a name, where exporters put the distinguishing part.
const tail = (text, length) => (text.length > length ? `…${text.slice(1 - length).replace(/^\p{Cs}/u, "")}` : text);
const head = (text, length) => (text.length > length ? `${text.slice(0, length - 1).replace(/\p{Cs}$/u, "")}…` : text);

/* Derived data */

const items = { kernel: kernels, node: nodes, buffer: buffers };
// The graph shows layers, and selects their kernels.
const shown = { layer: layers, node: nodes };
for (const [kind, list] of Object.entries({ ...items, ...shown })) {
  list.forEach((item, position) => Object.assign(item, { kind, position }));
}

const nodesByLabel = new Map(nodes.map((node) => [node.label, node]));
for (const node of nodes) {
  Object.assign(node, { calls: [], readers: [] });
  node.after.forEach((source) => nodes[source].readers.push(node.position));
  node.words = [node.operator, node.name, ...node.outputs.map((x) => x.name)].join(" ").toLowerCase();
}
for (const kernel of kernels) {
  kernel.fused = kernel.nodes.flatMap((label) => nodesByLabel.get(label) ?? []);
  kernel.fused.forEach((node) => node.calls.push(kernel));
  kernel.title = kernel.operators;
  kernel.cost = kernel[data.measure] ?? 0;
  kernel.words = [kernel.function, kernel.schedule, ...kernel.nodes].join(" ").toLowerCase();
  Object.assign(kernel, { readers: [], held: [] });
  kernel.after.forEach((source) => kernels[source].readers.push(kernel.position));
}
for (const layer of layers) {
  layer.members = layer.kernels.map((position) => Object.assign(kernels[position], { layer, category: layer.category }));
  layer.fused = layer.nodes.map((position) => nodes[position]);
  layer.cost = sum(layer.members, (kernel) => kernel.cost);
  layer.words = [layer.category, ...[...layer.members, ...layer.fused].map((each) => each.words)].join(" ");
}
for (const buffer of buffers) buffer.kernels.forEach((user) => kernels[user].held.push(buffer));

// A kernel's cost is what a profile measured, or else its operations.
const costName = data.measure === "seconds" ? "time" : data.measure;
const spellCost = data.measure === "seconds" ? duration : count;
const spellProfile = (kernel) =>
  `${spellCost(kernel.cost)}${data.measure === "seconds" ? "" : ` ${data.measure}`}, ${percent(share(kernel))} of a call`;
const reach = (rates) => `${Math.round(100 * rates.fraction)} % of ${rates.ceiling}`;
const totalCost = sum(kernels, (kernel) => kernel.cost);
const highestCost = largest(kernels, (kernel) => kernel.cost) || 1;
const highestLayerCost = largest(layers, (layer) => layer.cost) || 1;
const share = (kernel) => kernel.cost / (totalCost || 1);

// A kind of layer has the same colour in every model.
const colours = new Map(data.categories.map((name, rank) => [name, `var(--hue${rank})`]));
const colourOf = (item) => colours.get(item?.category ?? data.categories.at(-1));
const categories = data.categories
  .map((name) => ({ name, members: kernels.filter((kernel) => kernel.category === name) }))
  .map((category) => ({ ...category, cost: sum(category.members, (kernel) => kernel.cost) }))
  .sort((a, b) => b.cost - a.cost);
const families = categories.filter(({ members }) => members.length);
const swatch = (colour) => html("i", { class: "swatch", style: { background: colour } });
const legend = (listed = families) =>
  html("div", { class: "legend" }, listed.map(({ name }) => html("span", {}, swatch(colours.get(name)), name)));

const kernelTip = (kernel) => [
  `#${kernel.position}  ${head(kernel.title, 70)}`,
  kernel.schedule,
  `${count(kernel.operations)} operations, ${size(kernel.bytes)}`,
  profiled && spellProfile(kernel),
];

/* View state. The URL holds the view and the selection, so Back and links work. */

const state = { view: null, selected: null, query: [] };

const addressOf = (item, view = state.view) => `#${view}${item ? `/${item.kind}/${item.position}` : ""}`;
const select = (item) => (location.hash = addressOf(item));
const link = (item, ...children) => html("a", { href: addressOf(item) }, children);
const matches = (words) => state.query.every((word) => words.includes(word));
