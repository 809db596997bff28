// The arena over time: a rectangle for each buffer, across the kernels during which it is live.

const LEAST_KERNELS_IN_SIGHT = 12;

// A few round tick values from 0 to `end`.
function ticks(end, base) {
  const least = Math.max(end / 8, 1);
  const power = base ** Math.floor(Math.log(least) / Math.log(base));
  const gap = [1, 2, 5, 10].map((x) => x * power).filter((x) => base === 10 || x <= 2 * power).find((x) => x >= least);
  return Array.from({ length: Math.floor(end / gap) + 1 }, (_, position) => position * gap);
}

function arena() {
  const inUse = data.arena_in_use;
  const peak = inUse.indexOf(largest(inUse));
  const height = data.arena_bytes;
  let zoom = 1;

  const bufferTip = (buffer) => [
    tail(buffer.name, 80) + (buffer.scratch ? " (scratch)" : ""),
    `${size(buffer.bytes)} of ${buffer.dtype}, at ${whole(buffer.offset)}`,
    buffer.kernels.length > 0 && `first used by #${buffer.kernels[0]} ${head(kernels[buffer.kernels[0]].title, 50)}`,
  ];
  const boundsOf = (item) =>
    item.kind === "kernel"
      ? { x: item.position, y: 0, width: 1, height }
      : { x: item.first, y: height - item.offset - item.bytes, width: item.last - item.first + 1, height: item.bytes };
  const drawBuffer = (buffer) =>
    svg("rect", {
      ...boundsOf(buffer),
      class: buffer.scratch ? "buffer scratch" : "buffer",
      fill: colourOf(kernels[buffer.kernels.find((user) => kernels[user].schedule !== "fill")]),
      tip: () => bufferTip(buffer),
      onclick: () => select(buffer),
    });

  const levels = ticks(height, 2);
  const outline = svg("rect", { class: "outline" });
  const map = svg(
    "svg",
    { viewBox: `0 0 ${kernels.length} ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": "The arena over time" },
    svg("path", { class: "grid", d: levels.map((level) => `M0,${height - level}H${kernels.length}`).join("") }),
    [...buffers].sort((a, b) => b.bytes - a.bytes).map(drawBuffer),
    svg("path", { class: "usage", d: `M0,${height}${inUse.map((bytes, position) => `V${height - bytes}H${position + 1}`).join("")}` }),
    outline,
  );
  const times = html("div", { class: "times" });
  const extent = html("div", { class: "extent" }, map, times);
  const scroller = html("div", { class: "scroller", tabindex: 0 }, extent);
  const offsets = html("div", { class: "offsets" }, levels.map((level) => html("span", { style: { bottom: `${(100 * level) / height}%` } }, size(level))));

  function zoomBy(factor) {
    const middle = (scroller.scrollLeft + scroller.clientWidth / 2) / (scroller.scrollWidth || 1);
    zoom = clamp(zoom * factor, 1, Math.max(kernels.length / LEAST_KERNELS_IN_SIGHT, 1));
    extent.style.width = `${100 * zoom}%`;
    map.classList.toggle("dense", kernels.length / zoom > 300);
    const gap = ticks(kernels.length / zoom, 10)[1] ?? 1;
    const label = (_, tick) => html("span", { style: { left: `${(100 * (tick * gap + 0.5)) / kernels.length}%` } }, `#${tick * gap}`);
    refill(times, Array.from({ length: Math.ceil(kernels.length / gap) }, label));
    scroller.scrollLeft = middle * scroller.scrollWidth - scroller.clientWidth / 2;
    reveal();
  }

  function reveal() {
    if (!state.selected || state.selected.kind === "node") return;
    const left = (boundsOf(state.selected).x / kernels.length) * scroller.scrollWidth;
    if (Math.abs(left - scroller.scrollLeft - scroller.clientWidth / 2) > scroller.clientWidth / 2) {
      scroller.scrollLeft = left - scroller.clientWidth / 2;
    }
  }

  function update() {
    const item = state.selected;
    furnish(outline, item && item.kind !== "node" ? boundsOf(item) : { width: 0, height: 0 }, []);
    reveal();
  }

  zoomBy(1);
  const tools = html(
    "div",
    { class: "tools" },
    html("span", { class: "group" }, button("−", () => zoomBy(0.5), "Zoom out"), button("+", () => zoomBy(2), "Zoom in")),
    html("span", {}, `The arena has ${size(height)}. At most ${size(inUse[peak])} is in use, in `,
      html("a", { href: addressOf(kernels[peak], "arena") }, `#${peak} ${head(kernels[peak].title, 40)}`), "."),
    legend(),
  );
  const key = hint(
    "Each rectangle is a buffer, in the colour of the kernel that writes it; pale ones are scratch. Two overlap where a layer ",
    "writes over what it has read. The line is the total in use.",
  );
  return { element: html("div", { class: "arena" }, tools, html("div", { class: "stage" }, offsets, scroller), key), update };
}
