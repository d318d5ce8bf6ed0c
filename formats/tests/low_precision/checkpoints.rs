//! Layers that other tools wrote: as they are, under other labels, and damaged.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::{Checkpoint, Dtype, TensorFile};
use lowbit_formats::{A8Input, Int8Scaling, Weights};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::model::{LAYER, Model, Tensor, assert_error, check_slices, rows};
use crate::{product, relative_error};

const GROUP: &str = "config_groups/group_0";
const FOLDERS: [(&str, &str); 9] = [
    ("ct-fp8-w8a16", "fp8-a16"),
    ("ct-mxfp4", "mxfp4"),
    ("ct-nvfp4-a16", "nvfp4"),
    ("ct-nvfp4-w4a4", "nvfp4"),
    ("ct-w4afp8", "w4a8"),
    ("ct-w4afp8-packed", "w4a8"),
    ("ct-w8a8-dynamic", "w8a8"),
    ("ct-w8a8-static-asym", "w8a8"),
    ("modelopt-nvfp4", "nvfp4"),
];

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/low-precision").join(name)
}

fn json(name: &str, file: &str) -> Value {
    serde_json::from_slice(&fs::read(folder(name).join(file)).unwrap()).unwrap()
}

/// A folder's model, to change. A lone layer is renamed to [`LAYER`].
fn in_memory(name: &str) -> Model {
    let bytes = fs::read(folder(name).join("model.safetensors")).unwrap();
    let own = json(name, "case.json")["layer"].as_str().unwrap_or(LAYER).to_owned();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        let tensor =
            Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
        (name.replace(&own, LAYER), tensor)
    });
    Model { tensors: tensors.collect(), config: json(name, "config.json"), ..Model::default() }
}

fn scalar(value: f32) -> Tensor {
    Tensor::floats(Dtype::F32, &[1], &[value])
}

#[test]
fn each_gives_its_writers_output() {
    for (name, format) in FOLDERS {
        let case = json(name, "case.json");
        let model = Checkpoint::open(folder(name)).unwrap().with_16_bit_x();
        let weights = model.linear(case["layer"].as_str().unwrap()).unwrap();
        assert_eq!(weights.format_name(), format);
        check_slices(&model, case["layer"].as_str().unwrap(), name);
        if let Weights::Fp4(fp4) = &weights {
            assert_eq!(fp4.made_for_4_bit_x(), name != "ct-nvfp4-a16");
        }
        let [x, outputs] = ["x", "y"]
            .map(|file| TensorFile::open(folder(name).join(format!("{file}.safetensors"))).unwrap());
        let y = product(&weights, &x.tensor("x").unwrap().to_f32().unwrap());
        let error =
            |tensor| outputs.tensor(tensor).map(|theirs| relative_error(&y, &theirs.to_f32().unwrap()));
        assert!(f64::from(error("y").unwrap()) < case["tolerance"].as_f64().unwrap(), "{name}");
        // With x treated alike, only f32's rounding is left.
        let alike = error("y_quantized_x").or_else(|_| error("y")).unwrap();
        assert!(alike < 1e-6, "{name} is off by {alike}");
    }
}

#[test]
fn fp8_for_16_bit_x_still_runs_on_hopper_unless_asked() {
    let saved =
        in_memory("ct-fp8-w8a16").with("bias", Tensor::floats(Dtype::F32, &[128], &[0.5; 128])).save();
    let open = || Checkpoint::open(&saved).unwrap();
    let Weights::Fp8A16(asked) = open().with_16_bit_x().linear(LAYER).unwrap() else { panic!() };
    let usual = open().linear(LAYER).unwrap();
    assert!(usual.has_gpu_kernel() && usual.bias().is_some());
    assert_eq!(usual, asked.into_fp8().into());
}

#[test]
fn other_labels_give_the_same_layer() {
    let same = |name: &str, change: &dyn Fn(Model) -> Model| {
        assert_eq!(change(in_memory(name)).load().unwrap(), in_memory(name).load().unwrap(), "{name}");
    };
    for (name, preset) in [
        ("ct-mxfp4", "MXFP4"),
        ("ct-nvfp4-a16", "NVFP4A16"),
        ("ct-nvfp4-w4a4", "NVFP4"),
        ("ct-w4afp8", "W4AFP8"),
        ("ct-w8a8-dynamic", "W8A8"),
    ] {
        same(name, &|model| model.set("config_groups", json!({preset: ["Linear"]})));
        same(name, &|model| model.set("format", "float-quantized"));
        same(name, &|model| {
            model.set("format", "mixed-precision").set(&format!("{GROUP}/format"), Value::Null)
        });
    }
    same("ct-mxfp4", &|model| model.edit("weight_scale", |scales| scales.dtype = Dtype::F8_E8M0));
    let modelopt = in_memory("modelopt-nvfp4");
    let mixed = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "NVFP4", "group_size": 16}}});
    same("modelopt-nvfp4", &|model| model.labelled(mixed.clone()));
    let legacy = modelopt.clone().labelled(Value::Null).save();
    fs::copy(folder("modelopt-nvfp4/hf_quant_config.json"), legacy.path().join("hf_quant_config.json"))
        .unwrap();
    assert_eq!(crate::model::load(legacy.path()).unwrap(), modelopt.load().unwrap());
    let Ok(Weights::Fp4(a16)) =
        modelopt.clone().set("quant_algo", "W4A16_NVFP4").without("input_scale").load()
    else {
        panic!()
    };
    assert!(!a16.made_for_4_bit_x());
    assert_eq!(rows(&a16.into()), rows(&modelopt.load().unwrap()));
}

#[test]
fn each_layer_of_a_mixed_model_takes_the_group_that_it_fits() {
    let names = ["ct-mxfp4", "ct-nvfp4-a16", "ct-w8a8-dynamic", "ct-w4afp8-packed"];
    let mut mixed =
        Model::default().set("quant_method", "compressed-tensors").set("format", "mixed-precision");
    for name in names {
        let own = in_memory(name);
        let group = own.config["quantization_config"]["config_groups"]["group_0"].clone();
        mixed = mixed.and(name, &own).set(&format!("config_groups/{name}"), group);
    }
    let saved = mixed.save();
    for name in names {
        assert_eq!(Checkpoint::open(&saved).unwrap().linear(name).unwrap(), in_memory(name).load().unwrap());
    }
}

#[test]
fn the_config_says_how_x_becomes_int8() {
    let input = |model: Model| match model.load().unwrap() {
        Weights::A8(weights) => weights.input(),
        other => panic!("{other:?}"),
    };
    let symmetric = format!("{GROUP}/input_activations/symmetric");
    assert_eq!(
        input(in_memory("ct-w8a8-dynamic").set(&symmetric, false)),
        A8Input::Int8(Int8Scaling::AsymmetricToken)
    );
    let calibrated = in_memory("ct-w8a8-static-asym").set(&symmetric, true).with("input_scale", scalar(0.5));
    assert_error(calibrated.load(), &["input_zero_point", "does not apply"]);
    assert_eq!(
        input(calibrated.without("input_zero_point")),
        A8Input::Int8(Int8Scaling::Static { scale: 0.5, zero_point: 0 })
    );
    let weight_only = in_memory("ct-w8a8-dynamic").set(&format!("{GROUP}/input_activations"), Value::Null);
    let Ok(Weights::A8(a8)) = in_memory("ct-w8a8-dynamic").load() else { panic!() };
    assert_eq!(weight_only.load().unwrap(), a8.into_weight_only().into());
}

#[test]
fn damaged_and_unsupported_layers_are_refused_by_name() {
    let [mx, nv, modelopt, w4a8, dynamic, calibrated] =
        ["ct-mxfp4", "ct-nvfp4-a16", "modelopt-nvfp4", "ct-w4afp8", "ct-w8a8-dynamic", "ct-w8a8-static-asym"]
            .map(|name| move || in_memory(name));
    let key = |rest: &str| format!("{GROUP}/{rest}");
    for (model, phrases) in [
        (
            mx().edit("weight_scale", |scales| scales.bytes[5] = 255),
            ["weight_scale`", "element 5 of the block-scale tensor is NaN"],
        ),
        (nv().edit("weight_scale", |scales| scales.bytes[5] = 0x7f), ["weight_scale`", "NaN"]),
        (nv().with("weight_global_scale", scalar(f32::NAN)), ["weight_global_scale", "NaN"]),
        (nv().with("weight_global_scale", scalar(0.0)), ["weight_global_scale", "divided by"]),
        (nv().without("weight_global_scale"), ["weight_global_scale", "missing"]),
        (mx().with("weight_global_scale", scalar(2.0)), ["weight_global_scale", "does not apply"]),
        (nv().edit("weight_scale", |scales| scales.shape.reverse()), ["[128, 24]", "blocks of 16"]),
        (nv().edit("weight_scale", |scales| scales.dtype = Dtype::U8), ["weight_scale", "F8_E4M3"]),
        (nv().set(&key("weights/group_size"), 32), ["group_size", "`32`"]),
        (mx().set(&key("input_activations/num_bits"), 8), ["input_activations.num_bits", "`8`"]),
        (modelopt().with("weight_scale_2", scalar(f32::INFINITY)), ["weight_scale_2", "not finite"]),
        (modelopt().with("pre_quant_scale", scalar(2.0)), ["pre_quant_scale", "does not apply"]),
        (modelopt().set("quant_algo", "NVFP4_AWQ"), ["quant_algo", "NVFP4_AWQ"]),
        (modelopt().set("group_size", 32), ["group_size", "`32`"]),
        (w4a8().edit("weight", |codes| codes.bytes[3] = 8), ["column 3 is 8", "-8 to 7"]),
        (dynamic().set(&key("input_activations/strategy"), "tensor"), ["strategy", "by token"]),
        (calibrated().without("input_zero_point"), ["input_zero_point", "missing"]),
        (calibrated().with("input_scale", scalar(f32::NAN)), ["input_scale", "NaN"]),
        (
            calibrated().with("input_zero_point", Tensor::integers(Dtype::I32, &[1], [128])),
            ["input_zero_point", "128"],
        ),
    ] {
        assert_error(model.load(), &phrases);
    }
}

#[test]
fn gpt_oss_gives_the_wholes_slices() {
    let model = Checkpoint::open(folder("../moe/gpt-oss-mxfp4")).unwrap();
    for projection in ["gate_proj", "up_proj", "down_proj"] {
        check_slices(&model, &format!("{}.experts.1.{projection}", model.moe_names()[0]), "gpt-oss");
    }
}

#[test]
fn damage_in_gpt_oss_shows_in_its_own_expert() {
    const EXPERTS: &str = "model.layers.0.mlp.experts";
    let mut model = in_memory("../moe/gpt-oss-mxfp4");
    // The second row of the second expert, which is up's.
    model.tensors.get_mut(&format!("{EXPERTS}.gate_up_proj_scales")).unwrap().bytes[257 * 8] = 255;
    let saved = model.save();
    let layer = |name: &str| Checkpoint::open(&saved).unwrap().linear(&format!("{EXPERTS}.{name}"));
    assert_error(layer("1.up_proj"), &["gate_up_proj_scales", "NaN"]);
    assert_eq!(["1.gate_proj", "0.up_proj"].map(|name| layer(name).unwrap().shape()), [[128, 256]; 2]);
}

#[test]
fn mutated_layers_never_panic() {
    let cases = std::env::var("LOWBIT_FUZZ_CASES").map_or(1000, |cases| cases.parse().unwrap());
    let names = FOLDERS.iter().map(|(name, _)| *name).chain(["../moe/gpt-oss-mxfp4"]);
    let (seeds, mut loaded) = (Vec::from_iter(names.map(in_memory)), 0);
    for case in 0..cases {
        let rng = &mut StdRng::seed_from_u64(case);
        let mut model = seeds.choose(rng).unwrap().clone();
        let tensor = model.tensors.values_mut().choose(rng).unwrap();
        let size = *[0, 1, 2, 3, 6, 16, 17].choose(rng).unwrap();
        match rng.random_range(0..5) {
            0 => {
                tensor.dtype =
                    *[Dtype::U8, Dtype::I8, Dtype::F8_E4M3, Dtype::F8_E8M0, Dtype::F32].choose(rng).unwrap()
            }
            1 => tensor.shape.iter_mut().choose(rng).into_iter().for_each(|axis| *axis = size),
            2 => tensor.shape.insert(rng.random_range(0..=tensor.shape.len()), size.min(2)),
            3 => drop(tensor.shape.pop()),
            _ => *tensor.bytes.iter_mut().choose(rng).unwrap() = *[0, 0x7f, 0xfe, 0xff].choose(rng).unwrap(),
        }
        tensor.bytes.resize(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8, 0x3c);
        let saved = model.save();
        let checkpoint = Checkpoint::open(&saved).unwrap();
        let _ = checkpoint.moe("model.layers.0.mlp").map(|block| block.load());
        let weights = [LAYER, "model.layers.0.mlp.experts.5.up_proj"]
            .into_iter()
            .find_map(|name| checkpoint.linear(name).ok());
        if let Some(weights) = weights {
            assert!(
                weights.dequantize_row(weights.n() - 1).iter().all(|value| value.is_finite()),
                "case {case}"
            );
            loaded += 1;
        }
    }
    assert!(
        loaded > cases / 10 && loaded < cases * 9 / 10,
        "{loaded} of {cases} loaded: the mutations are one-sided"
    );
}
