// The frame: tabs, the URL, the search, keys and tooltips.
// A view is made when first shown. It has an `element`, and maybe `update`, `search` and `step`.

const makers = new Map(
  [
    ["overview", overview],
    ["graph", graph],
    kernels.length > 0 && ["kernels", kernelTable],
    buffers.length > 0 && ["arena", arena],
    kernels.some(isPlotted) && ["roofline", roofline],
    ["patterns", patternList],
    data.quantization.length > 0 && ["quantization", quantization],
  ].filter(Boolean),
);
const views = new Map();
const [title, tabs, searchBox, stage, tooltip] = ["title", "tabs", "search", "views", "tooltip"].map((id) => document.getElementById(id));

function follow() {
  const [name, kind, position] = location.hash.slice(1).split("/");
  const before = state.view;
  state.view = makers.has(name) ? name : "overview";
  state.selected = (Object.hasOwn(items, kind) && items[kind][Number(position)]) || null;
  const tab = (each) => html("a", { href: addressOf(state.selected, each), "aria-current": each === state.view && "page" }, each);
  refill(tabs, [...makers.keys()].map(tab));
  showDetails(state.selected);
  tooltip.hidden = true;

  if (!views.has(state.view)) views.set(state.view, makers.get(state.view)());
  const view = views.get(state.view);
  if (!view.element.isConnected) stage.append(view.element);
  for (const each of views.values()) each.element.classList.toggle("away", each !== view);
  if (before !== state.view) view.search?.();
  view.update?.();
}

function step(direction) {
  const inOrder = () => kernels[clamp((state.selected?.kind === "kernel" ? state.selected.position : -1) + direction, 0, kernels.length - 1)];
  const next = (views.get(state.view).step ?? inOrder)(direction);
  if (next) location.replace(addressOf(next));
}

searchBox.oninput = () => {
  state.query = searchBox.value.toLowerCase().split(/\s+/).filter(Boolean);
  const view = views.get(state.view);
  if (view.search) view.search();
  else location.hash = addressOf(state.selected, makers.has("kernels") ? "kernels" : "graph");
};

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const keys =
    event.target === searchBox
      ? { Enter: () => step(event.shiftKey ? -1 : 1) }
      : { "/": () => searchBox.select(), Escape: () => select(null), j: () => step(1), k: () => step(-1) };
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  if (event.key === "/") searchBox.focus();
  keys[event.key]();
};

document.onpointermove = (event) => {
  let owner = event.target;
  while (owner && !owner.tip) owner = owner.parentNode;
  tooltip.hidden = !owner;
  if (!owner) return;
  refill(tooltip, owner.tip().filter(Boolean).map((line) => html("div", {}, line)));
  const beside = (place, extent, room) => (place + extent + 20 > room ? Math.max(place - extent - 12, 0) : place + 14);
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
};

refill(title, html("h1", {}, data.source.file), html("span", { class: "hint" }, `${data.target}, ${plural(data.threads, "thread")}`));
addEventListener("hashchange", follow);
follow();
