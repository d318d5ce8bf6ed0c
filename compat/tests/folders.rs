//! Folders that the released program quantised open whole, and give the outputs that it gave.

use std::path::Path;

use lowbit::{Checkpoint, Device, Linear, Weights, f16};

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("folders").join(name)).unwrap()
}

fn values(file: &Checkpoint, name: &str) -> Vec<f32> {
    file.tensor(name).unwrap().to_f32().unwrap()
}

/// The layer's output for the first K columns of the two stored tokens.
fn run(weights: &Weights) -> Vec<f16> {
    let (device, k) = (Device::cpu(), weights.k());
    let tokens = values(&open("expected/x.safetensors"), "x");
    let x: Vec<f16> = tokens.chunks(256).flat_map(|token| &token[..k]).map(|&x| f16::from_f32(x)).collect();
    let layer = Linear::new(&device, weights).unwrap();
    layer.forward(&device.upload(&x, [2, k]).unwrap()).unwrap().to_vec().unwrap()
}

const LAYERS: [&str; 10] = [
    "lm_head",
    "model.embed_tokens",
    "model.layers.0.self_attn.q_proj",
    "model.layers.0.self_attn.k_proj",
    "model.layers.0.self_attn.v_proj",
    "model.layers.0.self_attn.o_proj",
    "model.layers.0.mlp.gate",
    "model.layers.0.mlp.experts.0.down_proj",
    "model.layers.0.mlp.experts.1.down_proj",
    "model.layers.1.mlp.router.layer",
];
const COPIED: [&str; 3] =
    ["model.norm.weight", "model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"];

fn check(folder: &str, format: &str) {
    let (model, expected) = (open(folder), open(&format!("expected/{folder}.safetensors")));
    for name in model.layer_names() {
        model.linear(name).unwrap_or_else(|error| panic!("{error}"));
    }
    assert_eq!(model.linear("model.layers.0.self_attn.o_proj").unwrap().format_name(), format);
    for name in LAYERS {
        assert!(name == "lm_head" || model.layer_names().contains(&name), "{name} is not listed");
        let (y, expected) = (run(&model.linear(name).unwrap()), values(&expected, name));
        // A CPU without FMA may round the other way, by one of f16's last places.
        let last_place = expected.iter().fold(0.0, |peak, y| y.abs().max(peak)) / 1024.0;
        assert!(y.len() == expected.len() && last_place > 0.0, "{name}");
        for (y, expected) in y.into_iter().zip(expected) {
            assert!((y.to_f32() - expected).abs() <= last_place, "{name} gives {y}, and gave {expected}");
        }
    }
    for name in COPIED {
        assert_eq!(values(&model, name), values(&open("expected/copied.safetensors"), name));
    }
}

macro_rules! folders {
    ($($test:ident: $folder:literal is $format:literal,)*) => {$(
        #[test]
        fn $test() {
            check($folder, $format);
        }
    )*};
}

folders! {
    int4: "int4" is "int4",
    int8: "int8" is "int8",
    int8_in_groups: "int8-g32" is "int8",
    ternary: "ternary" is "ternary",
    fp8: "fp8" is "fp8",
    fp8_in_blocks: "fp8-block" is "fp8",
    sparse_fp8: "sparse-fp8" is "sparse-fp8",
}
