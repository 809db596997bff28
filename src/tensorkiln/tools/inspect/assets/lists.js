// The views that are tables: kernels, patterns, and the error of quantization.

const MOST_PLACES = 200;
const NOISY_DB = 20;

function kernelTable() {
  const figure = (title, value, show, width = 96) => ({ title, value, show, width, numeric: true });
  const cost = (_, kernel) => meter(kernel.cost / highestCost, colourOf(kernel), percent(share(kernel)));
  const names = (kernel) => kernel.fused.map((node) => node.name).join(", ");
  const columns = [
    figure("#", (kernel) => kernel.position, whole, 64),
    { title: "operators", value: (kernel) => kernel.title, show: (x, kernel) => [swatch(colourOf(kernel)), x], width: 300 },
    { title: "schedule", value: (kernel) => kernel.schedule, width: 170 },
    figure("share", (kernel) => kernel.cost, cost, 150),
    profiled && figure(costName, (kernel) => kernel[data.measure], spellCost, 104),
    figure("operations", (kernel) => kernel.operations, count, 100),
    figure("bytes", (kernel) => kernel.bytes, size),
    figure("weights", (kernel) => kernel.weight_bytes, size),
    data.peak_gflops && figure("GFLOP/s", (kernel) => kernel.rates?.gflops, rounded),
    data.peak_gflops && figure("reaches", (kernel) => kernel.rates?.fraction, (_, kernel) => reach(kernel.rates), 172),
    { title: "nodes", value: names, show: (x) => html("span", { class: "hint" }, head(x, 200)) },
  ];
  return table(kernels, columns.filter(Boolean), { noun: "kernel" });
}

function patternList() {
  const entry = (pattern) => {
    const places = html("ul");
    const more = pattern.at.length > MOST_PLACES && html("li", {}, "and more, which --json lists");
    const ontoggle = () => refill(places, pattern.at.slice(0, MOST_PLACES).map((place) => html("li", {}, place)), more);
    const prose = pattern.summary.split("`").map((text, position) => (position % 2 ? html("code", {}, text) : text));
    const summary = html("summary", {}, html("b", {}, `${whole(pattern.at.length)} ×`), html("code", {}, pattern.name), html("span", {}, prose));
    return html("details", { class: "pattern", ontoggle }, summary, places);
  };
  const content = card(
    `${plural(data.source.nodes, "node")} became ${whole(nodes.length)}`,
    hint(
      data.patterns.length ? "These rewrites ran before the graph was compiled. Open one for the nodes that it replaced. " : "No pattern fired. ",
      "Attention and the folding of scales into weights are found later, by structure, and show as kernels.",
    ),
    data.patterns.map(entry),
  );
  return { element: html("div", { class: "sheet" }, html("div", {}, content)) };
}

function quantization() {
  const layers = data.quantization.map((layer, position) => ({ ...layer, position }));
  const byOutput = new Map(nodes.flatMap((node) => node.outputs.map((output) => [output.name, node])));
  const byName = new Map(nodes.map((node) => [node.name, node]));
  const nodeOf = (layer) => byName.get(layer.layer) ?? byOutput.get(layer.tensor);
  layers.forEach((layer, position) => {
    const before = layers[position - 1]?.sqnr_db;
    layer.change = layer.sqnr_db != null && before != null ? layer.sqnr_db - before : null;
    layer.words = `${layer.layer} ${layer.op_type} ${layer.tensor}`.toLowerCase();
  });
  const best = Math.max(largest(layers, (layer) => layer.sqnr_db ?? 0), 1);
  const decibels = (x) => `${x.toFixed(1)} dB`;
  const colour = (layer) => (layer.sqnr_db < NOISY_DB ? "var(--alarm)" : "var(--hue2)");
  const columns = [
    { title: "#", value: (layer) => layer.position, width: 64, numeric: true },
    { title: "operator", value: (layer) => layer.op_type, width: 130 },
    { title: "signal to noise", value: (layer) => layer.sqnr_db, show: (x, layer) => meter(x / best, colour(layer), decibels(x)), width: 240, numeric: true },
    { title: "change", value: (layer) => layer.change, show: (x) => (x > 0 ? "+" : "") + decibels(x), width: 110, numeric: true },
    { title: "cosine", value: (layer) => layer.cosine, show: (x) => x.toFixed(5), width: 110, numeric: true },
    { title: "layer", value: (layer) => layer.layer },
  ];
  const view = table(layers, columns, { itemOf: nodeOf, noun: "layer" });
  const about = hint(
    "Each quantized tensor against the float model's, with all the error that has built up before it. A large drop from the row ",
    `above marks a layer that may need more bits. Red is under ${NOISY_DB} dB, and a dash means that there is no finite ratio.`,
  );
  view.element.classList.add("noise");
  view.element.prepend(html("div", { class: "tools" }, about));
  return view;
}
