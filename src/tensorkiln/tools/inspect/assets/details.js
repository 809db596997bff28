// The panel that describes the selected kernel, node or buffer.

const MOST_LINKS = 40;

let unpackedCode = null;

function codeOf(kernel) {
  if (!unpackedCode) {
    const packed = Uint8Array.from(atob(document.getElementById("code").textContent), (c) => c.charCodeAt(0));
    unpackedCode = new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  }
  return unpackedCode.then((code) => code[kernel.function]);
}

const C_TOKENS = new RegExp(
  [
    /(\/\*[^]*?\*\/)/,
    /\b(for|if|else|while|break|return|const|static|restrict|struct|KERNEL)\b/,
    /\b(void|bool|int|unsigned|char|float|double|\w+_t|[fiu]\d+x\d+)\b/,
    /\b(\d[\w.]*(?:(?<=[eEpP])[-+]\w+)?)/,
  ].map((part) => part.source).join("|"),
);
const C_CLASSES = [null, "comment", "keyword", "type", "number"];

function highlighted(code) {
  const block = html("pre", { class: "code", tabindex: 0 });
  code.split(C_TOKENS).forEach((text, position) => {
    const kind = C_CLASSES[position % C_CLASSES.length];
    const piece = text && new Text(text);
    if (piece) block.append(kind ? html("span", { class: kind }, piece) : piece);
  });
  return block;
}

function codeSection(kernel) {
  const section = html("section", {}, html("h3", {}, "C"));
  codeOf(kernel).then((code) => {
    const copy = button("Copy", () => navigator.clipboard?.writeText(code).then(() => refill(copy, "Copied"), () => {}));
    refill(section, html("h3", {}, `C, ${plural(code.trimEnd().split("\n").length, "line")}`, copy), highlighted(code));
  });
  return section;
}

const kernelLink = (kernel) => link(kernel, swatch(colourOf(kernel)), `#${kernel.position} ${head(kernel.title, 60)}`);
const nodeLink = (node) => link(node, html("b", {}, node.operator), " ", tail(node.name, 48));
const bufferLink = (buffer) => link(buffer, html("b", {}, size(buffer.bytes)), " ", tail(buffer.name, 50), buffer.scratch && " (scratch)");
const exactSize = (bytes) => (bytes < 1024 ? size(bytes) : `${size(bytes)} (${whole(bytes)} bytes)`);

function listing(title, list, show) {
  const more = list.length > MOST_LINKS && html("li", { class: "hint" }, `and ${whole(list.length - MOST_LINKS)} more`);
  const entries = list.slice(0, MOST_LINKS).map((item) => html("li", {}, show(item)));
  return list.length > 0 && html("section", {}, html("h3", {}, title), html("ul", {}, entries, more));
}

function aboutKernel(kernel) {
  const { rates } = kernel;
  const twins = kernels.filter((other) => other.function === kernel.function).length - 1;
  const ports = (names) => names.map((name) => `“${tail(name, 60)}”`);
  const others = (positions) => positions.map((position) => kernels[position]);
  const neighbour = (each) => (typeof each === "string" ? each : kernelLink(each));
  return {
    kind: `Kernel #${kernel.position}`,
    title: head(kernel.title, 120),
    views: ["graph", "kernels", buffers.length > 0 && "arena", isPlotted(kernel) && "roofline"],
    body: [
      facts([
        ["Kind", [swatch(colourOf(kernel)), kernel.category]],
        ["Schedule", kernel.schedule],
        ["Function", [html("code", {}, kernel.function), twins > 0 && `, shared with ${plural(twins, "other")}`]],
        ["Operations", whole(kernel.operations) + (kernel.in_loop ? " in each turn of its loop" : "")],
        kernel.strips > 1 && ["Strips", `${whole(kernel.strips)}, which these figures add up`],
        ["Touches", exactSize(kernel.bytes)],
        kernel.weight_bytes && ["Weights", exactSize(kernel.weight_bytes)],
        profiled && ["Takes", kernel.cost ? spellProfile(kernel) : "nothing: it did not run on these inputs"],
        rates?.runs > 1 && ["Runs", `${whole(rates.runs)} times in a call`],
        rates && ["Rates", `${rounded(rates.gflops)} GFLOP/s, ${rounded(rates.gigabytes_per_second)} GB/s`],
        rates && ["Reaches", reach(rates)],
      ]),
      listing("Nodes fused into it", kernel.fused, nodeLink),
      listing("Other kernels of its layer", kernel.layer.members.filter((each) => each !== kernel), kernelLink),
      html(
        "div",
        { class: "columns" },
        listing("Reads from", [...ports(kernel.reads), ...others(kernel.after)], neighbour),
        listing("Feeds", [...others(kernel.readers), ...ports(kernel.writes)], neighbour),
        listing("Buffers", kernel.held, bufferLink),
      ),
      codeSection(kernel),
    ],
  };
}

function aboutNode(node) {
  const operand = (x) => [html("b", {}, typeOf(x)), x.constant && " constant", " ", html("span", { class: "hint" }, tail(x.name, 50))];
  const problem = node.refused && data.unsupported.find((x) => x.operator === node.operator && x.nodes.includes(node.name));
  const others = (positions) => positions.map((position) => nodes[position]);
  return {
    kind: "Node",
    title: node.operator,
    views: ["graph"],
    body: [
      problem && html("div", { class: "problem" }, html("p", {}, `Unsupported: ${problem.reason}.`), remedy(problem)),
      facts([["Name", node.name], ...Object.entries(node.attributes)]),
      listing("Inputs", node.inputs, operand),
      listing("Outputs", node.outputs, operand),
      listing("Computed in", node.calls, kernelLink),
      data.compiles && !node.calls.length && hint("No kernel of its own: it was folded, became part of a neighbour, or is in a branch that never runs."),
      listing("Reads from", others(node.after), nodeLink),
      listing("Feeds", others(node.readers), nodeLink),
    ],
  };
}

function remedy(problem) {
  const [advice, ...code] = problem.remedy.split("\n");
  return [html("p", {}, advice), code.length > 0 && html("pre", { class: "code" }, lines(code.join("\n")))];
}

function aboutBuffer(buffer) {
  return {
    kind: buffer.scratch ? "Scratch buffer" : "Buffer",
    title: tail(buffer.name, 120),
    views: ["arena"],
    body: [
      facts([
        ["Size", exactSize(buffer.bytes)],
        ["Elements", buffer.dtype],
        ["Offset", whole(buffer.offset)],
        ["Held", buffer.first === buffer.last ? `in kernel #${buffer.first}` : `from kernel #${buffer.first} to #${buffer.last}`],
      ]),
      listing("Used by", buffer.kernels.map((user) => kernels[user]), kernelLink),
    ],
  };
}

function showDetails(item) {
  const panel = document.getElementById("details");
  panel.hidden = !item;
  if (!item) return;
  const about = { kernel: aboutKernel, node: aboutNode, buffer: aboutBuffer }[item.kind](item);
  const elsewhere = about.views.filter((view) => view && view !== state.view);
  refill(
    panel,
    html("div", { class: "heading" }, html("span", { class: "hint" }, about.kind), button("✕", () => select(null), "Close")),
    html("h2", {}, about.title),
    html("div", { class: "chips" }, elsewhere.map((view) => html("a", { href: addressOf(item, view) }, `Show in ${view}`))),
    about.body,
  );
  panel.scrollTop = 0;
}
