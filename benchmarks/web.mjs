// The timing half of web.py, which runs it in the folder of a compiled model.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import { load } from "./net.mjs";

const TURN_MS = 20;
// Node.js optimises WebAssembly only once it has run for a while.
const WARM_UP_MS = 1500;

const task = JSON.parse(process.argv[2]);
const array = { float32: Float32Array, int8: Int8Array }[task.dtype];
const values = new array(new Uint8Array(readFileSync("input.bin")).buffer);

ort.env.wasm.numThreads = 1;
const options = { graphOptimizationLevel: "all", logSeverityLevel: 3 };
const session = await ort.InferenceSession.create(readFileSync(task.model), options);
const feeds = { [task.name]: new ort.Tensor(task.dtype, values, task.shape) };
const model = await load();
const calls = { ours: () => model.run({ [task.name]: values }), theirs: () => session.run(feeds) };

async function medians(milliseconds) {
  const times = { ours: [], theirs: [] };
  for (const end = performance.now() + milliseconds; performance.now() < end; ) {
    for (const [name, call] of Object.entries(calls)) {
      for (const turn = performance.now() + TURN_MS; performance.now() < turn; ) {
        const start = performance.now();
        await call();
        times[name].push(performance.now() - start);
      }
    }
  }
  const median = (each) => each.sort((a, b) => a - b)[each.length >> 1];
  return { ours: median(times.ours), theirs: median(times.theirs) };
}

const [ours, theirs] = [calls.ours(), await calls.theirs()];
let difference = 0;
for (const [name, got] of Object.entries(ours)) {
  got.forEach((x, i) => (difference = Math.max(difference, Math.abs(x - theirs[name].data[i]))));
}
await medians(WARM_UP_MS);
console.log(JSON.stringify({ ...(await medians(1000 * task.seconds)), difference }));
