// `tensorkiln compile ../digits/digits.onnx --target wasm32 -o model` writes this module.
import { load } from "./model/digits.mjs";

// The network learned from 8x8 grids of ink, 0 to 16, with the digit as tall as the grid.
const SIDE = 8;
const FULL_INK = 16;
const PEN = 0.16;
const WIDEST = 0.75;
const PIXELS_IN_A_CELL = 8;

const canvas = document.querySelector("canvas");
const verdict = document.querySelector("output");
const meters = Array.from({ length: 10 }, () => {
  const item = document.querySelector("ol").appendChild(document.createElement("li"));
  return item.appendChild(document.createElement("meter"));
});
const model = await load();
let strokes = [];

function paint(context, width, place = (point) => point) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(...place(stroke[0]));
    for (const point of stroke) context.lineTo(...place(point));
  }
  context.stroke();
}

/** The strokes, centred and scaled to fill the grid, however large they were drawn. */
function asImage() {
  const size = SIDE * PIXELS_IN_A_CELL;
  const [x, y] = [0, 1].map((axis) => {
    const values = strokes.flat().map((point) => point[axis]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return { middle: (low + high) / 2, span: Math.max(high - low, 1) };
  });
  const down = (size * (1 - PEN)) / y.span;
  const across = Math.min(down, (size * (WIDEST - PEN)) / x.span);
  const context = new OffscreenCanvas(size, size).getContext("2d");
  paint(context, size * PEN, ([u, v]) => [
    size / 2 + (u - x.middle) * across,
    size / 2 + (v - y.middle) * down,
  ]);

  const { data } = context.getImageData(0, 0, size, size);
  const image = new Float32Array(SIDE * SIDE);
  const cell = (pixel) => Math.floor(pixel / PIXELS_IN_A_CELL);
  for (let pixel = 0; pixel < size * size; pixel++) {
    const ink = (FULL_INK * data[4 * pixel + 3]) / 255;
    image[SIDE * cell(pixel / size) + cell(pixel % size)] += ink / PIXELS_IN_A_CELL ** 2;
  }
  return image;
}

function update() {
  paint(canvas.getContext("2d"), 16);
  if (strokes.length === 0) {
    meters.forEach((meter) => (meter.value = 0));
    verdict.value = "Ready.";
    return;
  }
  const { probabilities } = model.run({ image: asImage() });
  meters.forEach((meter, digit) => (meter.value = probabilities[digit]));
  verdict.value = `This is a ${probabilities.indexOf(Math.max(...probabilities))}.`;
}

function follow(event) {
  strokes.at(-1).push([event.offsetX, event.offsetY]);
  update();
}

canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  strokes.push([]);
  follow(event);
});
canvas.addEventListener("pointermove", (event) => {
  if (canvas.hasPointerCapture(event.pointerId)) follow(event);
});
document.querySelector("button").addEventListener("click", () => {
  strokes = [];
  update();
});
update();
