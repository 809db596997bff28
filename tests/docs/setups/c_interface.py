from pathlib import Path

import tensorkiln as tk
from docs.fragments import assert_declared, run_statements, save_classifier, save_encoder, shell

save_classifier("model.onnx")
save_encoder("encoder.onnx")
shell("tensorkiln compile model.onnx -o out --name net --testbench")
varying = {"batch": (1, 2), "seq": (1, 64)}


def builds(script):
    shell(f"cd out\nCFLAGS='{' '.join(tk.load('out').manifest.cflags)}'\n{script}")


def links(fragment):
    Path("app.c").write_text('#include "net.h"\nint main(void) { return !NET_ARENA_BYTES; }\n')
    opening = "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_executable(app app.c)\n"
    Path("CMakeLists.txt").write_text(opening + fragment)
    shell("cmake -B build && cmake --build build --target app && build/app")


def declared(fragment):
    tk.compile("encoder.onnx", name="net", dims=varying, threads=2).save("general")
    assert_declared(fragment, "out/net.h", "general/net.h")


def encodes(fragment):
    tk.compile("encoder.onnx", name="net", dims=varying).save("varying")
    given = "static int64_t ids[NET_IDS_CAPACITY]; static float hidden[NET_HIDDEN_CAPACITY];"
    run_statements(fragment, "varying", given)


def runs_on_threads(fragment):
    tk.compile("model.onnx", name="net", threads=2).save("threaded")
    run_statements(fragment, "threaded", "static float input[8], scores[4];")
