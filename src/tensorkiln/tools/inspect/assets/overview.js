// The first view: why the model does not compile, or else its costs.

const HEAVIEST = 8;
const MOST_BARS = 300;
const MOST_NAMED = 6;

function overview() {
  const { source } = data;
  const parameters = sum(Object.values(source.parameters), (x) => x);
  const tile = (name, figure, ...remark) =>
    html("div", { class: "tile" }, html("span", {}, name), html("strong", {}, figure), hint(remark));
  const tiles = data.compiles
    ? [
        profiled && tile(costName, spellCost(totalCost), "in the kernels of one call"),
        tile("Operations", count(data.operations), `${plural(source.nodes, "node")} in ${plural(kernels.length, "kernel")}`),
        tile("RAM", size(data.ram_bytes), `arena ${size(data.arena_bytes)}, arguments ${size(data.ram_bytes - data.arena_bytes)}`),
        tile("Weights", size(data.weight_bytes), `packed from ${size(source.parameter_bytes)} in the file`),
      ]
    : [
        tile("Nodes", whole(source.nodes), `${whole(nodes.filter((node) => node.refused).length)} unsupported`),
        tile("Weights in the file", size(source.parameter_bytes), `${count(parameters)} parameters`),
      ];
  const content = [
    !data.compiles && problems(),
    data.over_budget.length > 0 && card("Over budget", data.over_budget.map((text) => html("div", { class: "problem" }, lines(text)))),
    html("div", { class: "tiles" }, tiles),
    data.notes.map((note) => html("p", { class: "note" }, `Note: ${note}`)),
    totalCost > 0 && card(`Where the ${costName} ${costName === "time" ? "goes" : "go"}`, costStrip(), legend()),
    html("div", { class: "cards" }, totalCost > 0 && [heaviest(), byCategory()], signature(), contents(), floatNodes()),
  ];
  return { element: html("div", { class: "sheet" }, html("div", {}, content)) };
}

function problems() {
  const refused = nodes.filter((node) => node.refused);
  const entry = (problem) => {
    const names = new Set(problem.nodes);
    const found = refused.filter((node) => node.operator === problem.operator && names.has(node.name));
    const chip = (node) => html("a", { href: addressOf(node, "graph") }, tail(node.name, 48) || "unnamed");
    const rest = found.slice(MOST_NAMED);
    const unfolded = html("div", { class: "chips" });
    const ontoggle = () => refill(unfolded, rest.map(chip));
    return html(
      "div",
      { class: "problem" },
      html("h3", {}, `${problem.operator}, ${plural(problem.nodes.length, "node")}: ${problem.reason}`),
      remedy(problem),
      html("div", { class: "chips" }, found.slice(0, MOST_NAMED).map(chip)),
      rest.length > 0 && html("details", { ontoggle }, html("summary", {}, `and ${whole(rest.length)} more`), unfolded),
    );
  };
  const fault = data.has_other_fault && html("div", { class: "problem" }, lines(data.error.message));
  return card("This model does not compile", fault, data.unsupported.map(entry));
}

// Groups adjacent kernels to bound the chart's size. A group has a total and a costliest kernel.
function bins(most) {
  const width = Math.ceil(kernels.length / most);
  return Array.from({ length: Math.ceil(kernels.length / width) }, (_, bin) => {
    const members = kernels.slice(bin * width, (bin + 1) * width);
    const top = members.reduce((a, b) => (b.cost > a.cost ? b : a));
    return { members, top, cost: sum(members, (kernel) => kernel.cost) };
  });
}

function costStrip() {
  const all = bins(MOST_BARS);
  const highest = largest(all, (bin) => bin.cost);
  const bars = all.map(({ members, top, cost }) => {
    const several = members.length > 1 && `The largest of ${members.length} kernels, which take ${spellCost(cost)}:`;
    const bar = html("i", { style: { height: `${(100 * cost) / highest}%`, background: colourOf(top) } });
    return html("span", { tip: () => [several, ...kernelTip(top)], onclick: () => select(top) }, bar);
  });
  return [
    html("div", { class: "axis" }, html("span", {}, spellCost(highest))),
    html("div", { class: all.length > 120 ? "strip dense" : "strip" }, bars),
    html("div", { class: "axis" }, html("span", {}, "#0"), html("span", {}, "kernels, in the order that they run"), html("span", {}, `#${kernels.length - 1}`)),
  ];
}

function heaviest() {
  const top = [...kernels].sort((a, b) => b.cost - a.cost).slice(0, HEAVIEST);
  const row = (kernel) => [
    html("a", { href: addressOf(kernel, "overview") }, `#${kernel.position} ${head(kernel.title, 120)}`),
    spellCost(kernel.cost),
    meter(kernel.cost / highestCost, colourOf(kernel), percent(share(kernel))),
  ];
  return card("Heaviest kernels", smallTable(["kernel", `>${costName}`, ">share"], top.map(row)));
}

function byCategory() {
  const row = (family) => [
    [swatch(colours.get(family.name)), family.name],
    whole(family.members.length),
    spellCost(family.cost),
    meter(share(family), colours.get(family.name), percent(share(family))),
  ];
  return card("By kind of layer", smallTable(["kind", ">kernels", `>${costName}`, ">share"], families.map(row)));
}

function floatNodes() {
  const found = data.float_nodes.flatMap((label) => nodesByLabel.get(label) ?? []);
  const chip = (node) => html("a", { href: addressOf(node, "graph") }, `${node.operator} ${tail(node.name, 32)}`);
  const rest = found.length > MOST_LINKS && html("span", {}, `and ${whole(found.length - MOST_LINKS)} more`);
  const chips = html("div", { class: "chips" }, found.slice(0, MOST_LINKS).map(chip), rest);
  return found.length > 0 && card("Still in floating point", hint("The model is quantized, but these nodes do not run in integers."), chips);
}

function signature() {
  const rows = ["input", "state", "output"].flatMap((role) =>
    data[`${role}s`].map((port) => [role, port.name, html("code", {}, typeOf(port))]),
  );
  const sizes = data.dims.map((dim) => ["dimension", dim.name, html("code", {}, `${dim.min}..${dim.max}`)]);
  return card("Inputs and outputs", smallTable(["", "name", "type"], [...rows, ...sizes]));
}

function contents() {
  const { source } = data;
  const listed = (counts, show) => Object.entries(counts).map(show).join(", ");
  const operators = Object.entries(source.operators).sort((a, b) => b[1] - a[1]);
  return card(
    "In the file",
    facts([
      ["Made by", source.producer],
      ["Opsets", listed(source.opsets, ([domain, version]) => `${domain} ${version}`)],
      ["Parameters", listed(source.parameters, ([type, number]) => `${whole(number)} ${type}`)],
    ]),
    html("div", { class: "chips" }, operators.map(([name, number]) => html("span", {}, `${name} `, html("b", {}, whole(number))))),
  );
}
