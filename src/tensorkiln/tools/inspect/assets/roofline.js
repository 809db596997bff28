// The roofline: each kernel's rate against its arithmetic intensity, under the machine's limits.

const PLOT = { width: 1000, height: 560, left: 64, right: 24, top: 20, bottom: 52 };

const isPlotted = (kernel) => Boolean(kernel.rates && kernel.operations && kernel.bytes);

// A logarithmic scale over whole decades.
function logScale(values, from, to) {
  const low = Math.floor(Math.log10(smallest(values)));
  const high = Math.max(Math.log10(largest(values) * 1.5), low + 1);
  const scale = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const powers = Array.from({ length: Math.floor(high) - low + 1 }, (_, step) => 10 ** (low + step));
  return Object.assign(scale, { powers, least: 10 ** low, most: 10 ** high });
}

function roofline() {
  const plotted = kernels.filter(isPlotted).sort((a, b) => b.cost - a.cost);
  const intensity = (kernel) => kernel.operations / kernel.bytes;
  const peak = data.peak_gflops;
  // Bandwidth depends on which cache holds the data, so the largest and the smallest kernel each get a roof.
  const bySize = [...plotted].sort((a, b) => b.bytes - a.bytes);
  const roofs = [bySize[0], bySize.at(-1)].map((kernel) => ({ rate: kernel.rates.peak_gigabytes_per_second, bytes: kernel.bytes }));
  if (roofs[1].rate < 1.3 * roofs[0].rate) roofs.pop();

  const [right, bottom] = [PLOT.width - PLOT.right, PLOT.height - PLOT.bottom];
  const x = logScale([...plotted.map(intensity), ...roofs.flatMap(({ rate }) => [peak / rate / 4, (2 * peak) / rate])], PLOT.left, right);
  const y = logScale([...plotted.map((kernel) => kernel.rates.gflops), peak / 10, peak], bottom, PLOT.top);

  const drawRoof = ({ rate, bytes }) => {
    const start = Math.max(x.least, y.least / rate);
    const [x0, y0, x1, y1] = [x(start), y(start * rate), x(peak / rate), y(peak)];
    const turned = `translate(${x0},${y0}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`;
    return [
      svg("path", { class: "roof", d: `M${x0},${y0}L${x1},${y1}H${right}` }),
      svg("text", { transform: turned, x: 16, y: -6 }, `${rounded(rate)} GB/s, reading ${size(bytes)}`),
    ];
  };
  const dots = new Map(
    plotted.map((kernel) => [
      kernel,
      svg("circle", {
        cx: x(intensity(kernel)),
        cy: y(kernel.rates.gflops),
        r: 3.5 + 12 * Math.sqrt(kernel.cost / Math.max(highestCost, totalCost / 20)),
        fill: colourOf(kernel),
        tip: () => [...kernelTip(kernel), `${rounded(kernel.rates.gflops)} GFLOP/s, ${reach(kernel.rates)}`],
        onclick: () => select(kernel),
      }),
    ]),
  );
  const plot = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": "Roofline" },
    x.powers.map((value) => [
      svg("path", { class: "grid", d: `M${x(value)},${PLOT.top}V${bottom}` }),
      svg("text", { x: x(value), y: bottom + 18, "text-anchor": "middle" }, String(Number(value.toPrecision(1)))),
    ]),
    y.powers.map((value) => [
      svg("path", { class: "grid", d: `M${PLOT.left},${y(value)}H${right}` }),
      svg("text", { x: PLOT.left - 8, y: y(value) + 4, "text-anchor": "end" }, String(Number(value.toPrecision(1)))),
    ]),
    svg("text", { x: (PLOT.left + right) / 2, y: PLOT.height - 8, "text-anchor": "middle" }, "operations for each byte touched"),
    svg("text", { transform: `translate(14,${(PLOT.top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, "GFLOP/s"),
    roofs.map(drawRoof),
    svg("text", { x: x(peak / roofs.at(-1).rate), y: y(peak) - 8 }, `peak, ${rounded(peak)} GFLOP/s`),
    [...dots.values()],
  );

  function update() {
    for (const [kernel, dot] of dots) {
      dot.classList.toggle("selected", kernel === state.selected);
      dot.classList.toggle("faded", !matches(kernel.words));
    }
  }

  const unplotted = kernels.length - plotted.length;
  const content = card(
    "Roofline",
    hint(
      "A dot's size follows its time, so a large dot far under the roof is where there is most to gain. The roofs were measured ",
      "in the same run. Operations are those of the direct algorithm, and the peak is for floats, so Winograd and integer kernels can rise above it.",
      unplotted > 0 && ` Not shown: ${plural(unplotted, "kernel")} that only moved data or did not run.`,
    ),
    plot,
    legend(families.filter(({ name }) => plotted.some((kernel) => kernel.category === name))),
  );
  return { element: html("div", { class: "sheet" }, html("div", {}, content)), update, search: update };
}
