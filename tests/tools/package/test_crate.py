"""The crate, under `cargo test` with tests of ours beside its own."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from commands import run, tools
from harness import floats, model_of, node
from shipped import ENTRIES, INPUTS, NETWORK, QUANTIZED, SIZES, SMOOTHING, STATES, WANT, listed

pytestmark = pytest.mark.slow


@pytest.fixture
def check(package):
    (cargo,) = tools("cargo")

    def passes(graphs, options, body):
        folder = package(graphs, f"--as crate {options}")
        (folder / "tests").mkdir()
        (folder / "tests/calls.rs").write_text(f"#[test]\nfn calls() {{ {body} }}\n")
        strict = {"RUSTFLAGS": "-D warnings", "RUSTDOCFLAGS": "-D warnings"}
        assert "calls ... ok" in run(cargo, "test", "--offline", folder=folder, **strict)

    return passes


def test_results_and_refusals(check):
    body = f"""
        use net::{{Dims, Error}};
        let (x, picks) = ([{listed(INPUTS["lambda"])}], [{listed(INPUTS["type"])}]);
        let (mut model, mut y) = (net::Model::new(), [0.0; 9]);
        let mut dims = Dims {{ rows: 3 }};
        assert_eq!(model.run(&mut dims, &x, &picks, &mut y), Err(Error::Weights));
        let weights = std::fs::read("net.weights").unwrap();
        assert_eq!(model.set_weights(&weights[64..]), Err(Error::Weights));
        model.set_weights(&weights).unwrap();

        // The model may move, to another thread too.
        let mut model = std::thread::spawn(move || model).join().unwrap();
        model.run(&mut dims, &x, &picks, &mut y).unwrap();
        assert!(y.iter().zip([{listed(WANT)}]).all(|(got, want)| (got - want).abs() < 1e-4));

        assert_eq!(model.run(&mut dims, &x[1..], &picks, &mut y), Err(Error::Length("lambda")));
        assert_eq!(model.run(&mut dims, &x, &picks, &mut y[1..]), Err(Error::Length("y")));
        assert_eq!(model.run(&mut dims, &x, &[0, 1, 24], &mut y), Err(Error::Index));
        assert_eq!(model.run(&mut Dims {{ rows: 0 }}, &[], &picks, &mut y), Err(Error::Dims));
        assert!(model.run(&mut Dims {{ rows: usize::MAX }}, &x, &picks, &mut y).is_err());
    """
    check(NETWORK, f"{SIZES} --threads 2 --weights file", body)


def test_entries_and_states(check):
    body = """
        let (mut model, mut y) = (net::Model::new(), [0.0; 2]);
        let mut all = [0.0; net::append::Y_CAPACITY];
        let mut dims = net::append::Dims::default();
        for _ in 0..2 {
            for (step, want) in [[-6.0, -9.0], [-7.0, -11.0]].into_iter().enumerate() {
                model.add(&[1.0, 2.0], &mut y).unwrap();
                assert_eq!(y, want);
                model.append(&mut dims, &[step as f32 + 1.0], &mut all).unwrap();
            }
            assert_eq!(all[..dims.n], [-1.0, -2.0]);
            assert!(model.append(&mut dims, &[0.0], &mut all[..2]).is_err());
            model.reset();
        }
    """
    check(ENTRIES, f"{STATES} --target native", body)


def test_scales_come_with_a_weights_file(check):
    body = 'assert_eq!(net::x_quantization(&std::fs::read("net.weights").unwrap()), (0.5, -3));'
    check(QUANTIZED, "--weights file --target native", body)


def test_a_stream(check):
    body = """
        let (mut model, mut y) = (net::Model::new(), [0.0; 4]);
        model.run(&[1.0, 2.0], &mut y[..2]).unwrap();
        model.stream_end(1).unwrap();
        model.run(&[4.0, 99.0], &mut y[2..]).unwrap();
        assert_eq!(y[net::STREAM_DELAY..], [3.0, 7.0, 6.0]);
    """
    check(SMOOTHING, "--stream t=2 --target native", body)


def test_every_kind_of_value(check):
    nodes = [
        node("StringConcat", "text text", "twice"),
        node("Cast", "x", "half", to=onnx.TensorProto.FLOAT16),
        node("Cast", "x", "nibbles", to=onnx.TensorProto.INT4),
        node("IsNaN", "x", "flags"),
        node("SequenceConstruct", "x x", "list"),
        node("RandomUniformLike", "x", "noise"),
    ]
    inputs = {"text": np.array(["a"], object), "x": floats(3)}
    body = """
        assert!(net::Text::new([0; 9]).is_none());
        let (mut model, text) = (net::Model::new(), [net::Text::new("é").unwrap()]);
        let (mut twice, mut list) = ([net::Text::default()], net::Value_list::EMPTY);
        let (mut half, mut nibbles, mut flags) = ([0; 3], [0; 2], [true; 3]);
        let mut draws = [[0.0; 3]; 3];
        for (number, noise) in draws.iter_mut().enumerate() {
            if number != 1 { model.seed(7); }
            let x = [1.0, 2.0, 3.0];
            model.run(&text, &x, &mut twice, &mut half, &mut nibbles, &mut flags, &mut list, noise)
                .unwrap();
        }
        assert_eq!(twice[0].as_bytes(), "éé".as_bytes());
        assert_eq!((half[0], nibbles[0], nibbles[1] & 15, flags), (0x3c00, 0x21, 3, [false; 3]));
        assert_eq!((list.count, list.data[5]), (2, 3.0));
        assert!(draws[0] != draws[1] && draws[0] == draws[2]);
    """
    graph = model_of(nodes, inputs, outputs="twice half nibbles flags list noise")
    check(graph, "--max-string 8 --target native", body)


def test_for_a_microcontroller_it_needs_no_standard_library(package):
    _, rustc, cargo = tools("arm-none-eabi-gcc", "rustc", "cargo")
    folder = package(ENTRIES, f"--as crate {STATES} --target cortex-m4 --weights file")
    assert "packaged for cortex-m4" in run(cargo, "build", "--offline", folder=folder, fails=True)

    # A second panic handler is refused if anything brings in `std`.
    run(
        rustc,
        "--edition=2021",
        "-Dwarnings",
        "--crate-type=lib",
        "--crate-name=net",
        folder / "src/lib.rs",
    )
    Path("firmware.rs").write_text("""
        #![no_std]
        pub static mut MODEL: net::Model = net::Model::new();
        #[panic_handler]
        fn stop(_: &core::panic::PanicInfo) -> ! { loop {} }
    """)
    run(rustc, "--edition=2021", "--crate-type=lib", "--extern=net=libnet.rlib", "firmware.rs")
