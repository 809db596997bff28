// A guest that is a WebAssembly module, whose path is the argument.
import { readFileSync, readSync, writeSync } from "node:fs";

function transfer(move, stream, address, count) {
  const bytes = new Uint8Array(instance.exports.memory.buffer, address >>> 0, count >>> 0);
  for (let done = 0; done < bytes.length; ) {
    const moved = move(stream, bytes, done, bytes.length - done);
    if (moved === 0) return 0;
    done += moved;
  }
  return 1;
}

const host = {
  read: (address, count) => transfer(readSync, 0, address, count),
  write: (address, count) => transfer(writeSync, 1, address, count),
  nanoseconds: () => performance.now() * 1e6,
};
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { host });
instance.exports.serve();
