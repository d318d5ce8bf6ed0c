//! Damaged and unsupported models get errors that name the file, the tensor and the cause.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, CheckpointErrorKind, Dtype};
use serde_json::{Value, json};

use crate::model::{LAYER, Model, Tensor, assert_error, load};
use crate::samples::{INPUT, WEIGHTS, WHOLE, bytes, every_variant, int4, static_input};

const SHAPE: [usize; 2] = [16, 256];
const FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn gptq() -> Model {
    int4(SHAPE, 64).act_order().gptq("gptq")
}

#[track_caller]
fn check_replaced(file: &str, bytes: &[u8], phrases: &[&str]) {
    let folder = gptq().save();
    fs::write(folder.path().join(file), bytes).unwrap();
    assert_error(load(folder.path()), &[&[file], phrases].concat());
}

#[test]
fn damaged_files() {
    let whole = gptq().file_bytes(|_| true);
    check_replaced(FILE, &whole[..whole.len() - 1], &["down_proj.scales", "truncated"]);
    for length in [0, 5, 100] {
        check_replaced(FILE, &whole[..length], &["truncated"]);
    }
    check_replaced(FILE, &[&whole[..], b"extra"].concat(), &["5 bytes follow"]);
    check_replaced(FILE, &[&u64::MAX.to_le_bytes(), &whole[8..]].concat(), &["header", "over the limit"]);
    check_replaced(FILE, b"GGUF\x03\0\0\0", &["GGUF"]);
    for file in [FILE, "config.json"] {
        check_replaced(
            file,
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            &["git lfs pull"],
        );
    }
    check_replaced("config.json", b"{\"bits\": 4,\n}", &["line 2"]);
}

#[test]
fn headers_that_disagree_with_themselves() {
    for (entry, cause) in [
        (json!({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}), "does not fill"),
        (json!({"dtype": "F32", "shape": [u64::MAX, 2], "data_offsets": [8, 0]}), "does not fill"),
        (json!({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}), "starts at byte 4"),
        (json!({"dtype": "F128", "shape": [1], "data_offsets": [0, 8]}), "F128"),
    ] {
        let header = json!({"w": entry}).to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat();
        check_replaced(FILE, &file, &["`w`", cause]);
    }
}

#[test]
fn missing_shards_and_shards_outside_the_folder() {
    let folder = gptq().save_sharded();
    fs::remove_file(folder.path().join("1.safetensors")).unwrap();
    assert_error(load(folder.path()), &["1.safetensors", "down_proj.qweight", "missing"]);

    let elsewhere = gptq().save();
    let absolute = elsewhere.path().join(FILE).display().to_string();
    let relative = format!("../{}/{FILE}", elsewhere.path().file_name().unwrap().display());
    for (shard, phrases) in [
        (&*absolute, [INDEX, "outside"]),
        (&*relative, [INDEX, "outside"]),
        ("0.safetensors", ["0.safetensors", "lacks it"]),
    ] {
        let index = json!({"weight_map": {format!("{LAYER}.qweight"): shard}});
        fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
        assert_error(load(folder.path()), &[phrases[0], "down_proj.qweight", phrases[1]]);
    }
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_error(load(folder.path()), &["download the index"]);
}

#[test]
fn folders_without_a_model() {
    let folder = tempfile::tempdir().unwrap();
    assert_error(load(folder.path()), &["no .safetensors file"]);
    assert_eq!(load(&folder.path().join("absent")).unwrap_err().kind(), CheckpointErrorKind::NotFound);
    fs::create_dir(folder.path().join(FILE)).unwrap();
    assert_error(load(folder.path()), &[FILE, "not a regular file"]);
}

#[test]
fn a_wrong_name_suggests_near_ones() {
    let others = ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj", "lm_head"];
    let folder = others.iter().fold(gptq(), |model, name| model.and(name, &gptq())).save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for wrong in ["model.layer.0.mlp.down_prj", "down_proj"] {
        assert_error(checkpoint.linear(wrong), &[wrong, &format!("nearest are `{LAYER}`")]);
    }
    assert_error(checkpoint.linear("\u{1b}[2J"), &["\\u{1b}[2J"]);
}

#[test]
fn control_and_direction_characters_are_escaped() {
    for character in "\u{7}\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}\u{2069}".chars() {
        let (name, shown) = (format!("é{character}"), format!("é{}", character.escape_default()));
        let odd_key = gptq().set(&format!("rotation {name}"), true);
        let checkpoint = |model: Model| Checkpoint::open(model.save().path()).unwrap();
        for error in [
            checkpoint(gptq().and(&name, &gptq().without("scales"))).linear(&name),
            checkpoint(gptq().and(&name, &gptq())).linear("é"),
            checkpoint(odd_key).linear(LAYER),
        ] {
            let message = error.unwrap_err().to_string();
            assert!(message.contains(&shown) && !message.contains(character), "{message:?}");
        }
    }
}

#[test]
fn every_companion_tensor_is_checked_for_its_shape() {
    for (case, _, model) in every_variant(16) {
        for name in model.tensors.keys() {
            let part = &name[LAYER.len() + 1..];
            if ["qweight", "weight"].contains(&part) {
                continue;
            }
            let stretched = model.clone().edit(part, |tensor| {
                tensor.shape[0] *= 5;
                tensor.bytes = tensor.bytes.repeat(5);
            });
            let error = stretched.load().err().unwrap_or_else(|| panic!("{case}: {part} passed"));
            assert_eq!(
                (error.tensor(), error.kind()),
                (Some(&**name), CheckpointErrorKind::Malformed),
                "{case}"
            );
            assert_error::<()>(Err(error), &[FILE, "shape"]);
        }
    }
}

#[test]
fn every_scale_and_bias_must_be_finite() {
    for (_, _, model) in every_variant(16) {
        for name in model.tensors.keys().filter(|name| name.contains("scale") || name.ends_with("bias")) {
            for bad in [f32::NAN, f32::INFINITY] {
                let spoiled = model.clone().edit(&name[LAYER.len() + 1..], |tensor| {
                    let bad = Tensor::floats(tensor.dtype, &[1], &[bad]).bytes;
                    tensor.bytes[..bad.len()].copy_from_slice(&bad);
                });
                assert_error(spoiled.load(), &[FILE, name, "element 0", "not finite"]);
            }
        }
    }
}

#[test]
fn tensors_with_impossible_contents() {
    let first_word =
        |value: i32| move |tensor: &mut Tensor| tensor.bytes[..4].copy_from_slice(&value.to_le_bytes());
    let packed = || int4(SHAPE, 64).act_order().pack_quantized();
    let sparse = || bytes(SHAPE, [1, WHOLE]).sparse();
    let bitnet = || int4(SHAPE, 1).bitnet(None);
    for (model, tensor, cause) in [
        (gptq().edit("g_idx", first_word(4)), "g_idx", "column 0 is 4"),
        (gptq().edit("g_idx", first_word(-1)), "g_idx", "column 0 is -1"),
        (gptq().without("g_idx"), "g_idx", "missing"),
        (gptq().without("scales"), "scales", "missing"),
        (gptq().edit("qweight", |tensor| tensor.dtype = Dtype::U32), "qweight", "U32"),
        (packed().edit("weight_g_idx", first_word(9)), "weight_g_idx", "column 0 is 9"),
        (packed().without("weight_g_idx"), "weight_g_idx", "missing"),
        (packed().without("weight_zero_point"), "weight_zero_point", "missing"),
        (packed().edit("weight_shape", first_word(0)), "weight_shape", "[0, 256]"),
        (packed().edit("weight_shape", first_word(1 << 30)), "weight_packed", "output channels"),
        (sparse().edit("bitmask", first_word(7)), "bitmask", "row 0"),
        (sparse().edit("compressed", first_word(0x7f)), "compressed", "NaN"),
        (static_input(sparse(), 0.0), "input_scale", "above zero"),
        (bytes(SHAPE, [128, 128]).block_fp8().edit("weight", first_word(0xff)), "weight", "NaN"),
        (bitnet().edit("weight", first_word(3)), "weight", "code 3"),
        (bitnet().edit("weight_scale", |tensor| tensor.bytes.fill(0)), "weight_scale", "divided"),
    ] {
        assert_error(model.load(), &[FILE, &format!("`{LAYER}.{tensor}`"), cause]);
    }
}

#[test]
fn unsupported_formats_are_refused_by_name() {
    let packed = || int4(SHAPE, 64).pack_quantized();
    let float = || bytes(SHAPE, [1, WHOLE]).float_quantized();
    let scaled =
        int4(SHAPE, 1).plain(Dtype::BF16).with("weight.absmax", Tensor::floats(Dtype::F32, &[1], &[1.0]));
    let marlin = Model::default().with("B", Tensor::integers(Dtype::I32, &[1, 1], [0]));
    for (model, cause) in [
        (scaled.set("quant_method", "bitsandbytes"), "`bitsandbytes`"),
        (gptq().set("bits", 3), "bits` is `3`"),
        (Model { config: gptq().config, ..marlin }.set("checkpoint_format", "marlin"), "`marlin`"),
        (int4(SHAPE, 64).awq().set("version", "GEMV"), "`gemv`"),
        (packed().set("format", "marlin-24"), "`marlin-24`"),
        (packed().set(INPUT, json!({"num_bits": 4})), "input_activations"),
        (packed().set("transform_config", json!({"config_groups": {}})), "transform_config"),
        (float().set(&format!("{WEIGHTS}/num_bits"), 4), "num_bits` is `4`"),
        (float().set("sparsity_config/format", "sparse-bitmask"), "`sparse-bitmask`"),
        (bytes(SHAPE, [128, 128]).block_fp8().set("fmt", "e5m2"), "`e5m2`"),
        (Model { config: json!({}), ..gptq() }, "no `quantization_config`"),
    ] {
        let error = model.load().unwrap_err();
        assert_eq!(error.kind(), CheckpointErrorKind::Unsupported, "{error}");
        assert_error::<()>(Err(error), &["config.json", LAYER, cause]);
    }
}

#[test]
fn wrong_settings_name_their_key() {
    for (key, value) in [("group_size", json!(0)), ("bits", json!("four")), ("bits", Value::Null)] {
        assert_error(gptq().set(key, value).load(), &["config.json", &format!("quantization_config.{key}")]);
    }
}
