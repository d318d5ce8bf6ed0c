//! Reading a block: stacks, the config's keys, and models that are damaged or unknown.

use std::fs;

use lowbit_formats::Error;
use lowbit_formats::checkpoint::Checkpoint;
use lowbit_formats::checkpoint::CheckpointErrorKind::{self, Malformed, NotFound, Unsupported};
use lowbit_formats::checkpoint::Dtype::{BF16, F16, F32};
use lowbit_formats::moe::{Gating, MoeWeights};
use lowbit_formats::quantize::Scheme;
use serde_json::{Value, json};

use crate::model::{Model, Tensor, assert_error, rows};
use crate::samples::{bytes, int4};
use crate::transformers::{check, in_memory};

const BLOCK: &str = "model.layers.0.mlp";

fn read(model: &Model) -> MoeWeights<'static> {
    let folder = model.save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    checkpoint.moe(checkpoint.moe_names()[0]).unwrap().load().unwrap()
}

#[track_caller]
fn assert_refused(model: &Model, kind: CheckpointErrorKind, phrases: &[&str]) {
    let folder = model.save();
    let error = Checkpoint::open(folder.path()).unwrap().moe(BLOCK).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_error(Err::<(), _>(error), phrases);
}

fn without(mut model: Model, part: &str) -> Model {
    model.tensors.retain(|name, _| !name.starts_with(&format!("{BLOCK}.{part}")));
    model
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::floats(F32, shape, &vec![0.0; shape.iter().product()])
}

/// Three experts of Qwen3-MoE, with H = 32 and I = 16, whose layers `write` makes from a shape and a seed.
fn qwen3(write: impl Fn([usize; 2], u64) -> Model) -> Model {
    let mut model = Model { config: write([16, 32], 0).config, ..Model::default() };
    for id in 0..3 {
        let layers = [("gate_proj", [16, 32]), ("up_proj", [16, 32]), ("down_proj", [32, 16])];
        for ((projection, shape), seed) in layers.into_iter().zip(3 * id..) {
            model = model.and(&format!("{BLOCK}.experts.{id}.{projection}"), &write(shape, seed));
        }
    }
    let keys = json!({"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2});
    model.beside(&format!("{BLOCK}.gate.weight"), zeros(&[3, 32])).about(&keys)
}

fn unquantised() -> Model {
    qwen3(|shape, seed| bytes(shape, [1, 1]).reseeded(seed).plain(BF16))
}

/// Joins each expert's gate and up, and then all the experts, as `transformers` 5 saves them.
fn stacked(mut model: Model, experts: usize, parts: &[&str]) -> Model {
    for (stack, projections) in
        [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])]
    {
        for part in parts {
            let names = (0..experts).flat_map(|id| {
                projections.iter().map(move |own| format!("{BLOCK}.experts.{id}.{own}.{part}"))
            });
            let slabs = Vec::from_iter(names.map(|name| model.tensors.remove(&name).unwrap()));
            let shape = vec![experts, projections.len() * slabs[0].shape[0], slabs[0].shape[1]];
            let tensor = Tensor {
                dtype: slabs[0].dtype,
                shape,
                bytes: slabs.into_iter().flat_map(|slab| slab.bytes).collect(),
            };
            model = model.beside(&format!("{BLOCK}.experts.{stack}{}", &part["weight".len()..]), tensor);
        }
    }
    model
}

#[test]
fn stacked_experts_read_as_separate_ones_do() {
    for (name, experts) in [("qwen3-fp8-block", 3), ("deepseek-v3-fp8-block", 6)] {
        check(
            name,
            stacked(in_memory(name), experts, &["weight", "weight_scale_inv"]).save_sharded().path(),
            true,
        );
    }
    let (separate, stack) = (read(&unquantised()), read(&stacked(unquantised(), 3, &["weight"])));
    assert!((0..3).all(|id| separate.expert(id) == stack.expert(id)));
}

#[test]
fn each_expert_keeps_its_own_act_order_and_activation_scales() {
    let sample = |shape, seed| int4(shape, 8).reseeded(seed).act_order();
    let scales = Tensor::floats(F16, &[16], &[4.0; 16]);
    let model = qwen3(|shape, seed| sample(shape, seed).gptq("gptq_v2"));
    let block = read(&model.beside(&format!("{BLOCK}.experts.1.act.scales"), scales));
    for id in 0..3 {
        let expert = block.expert(id).unwrap();
        for (weights, seed) in [expert.gate(), expert.up(), expert.down()].into_iter().zip(3 * id as u64..) {
            assert!(rows(weights) == sample(weights.shape(), seed).gptq("gptq_v2").expected, "layer {seed}");
        }
        let lowbit_formats::Weights::Int(down) = expert.down() else { panic!("down is not int4") };
        assert_eq!(down.act_scale(), (id == 1).then_some(&[0.25; 16][..]));
    }
}

#[test]
fn absent_keys_have_their_familys_defaults() {
    let normalizes = |model: Model, value: Value| {
        read(&model.about(&json!({"norm_topk_prob": value}))).router().unwrap().selection().normalize
    };
    let qwen = |model_type: &str| in_memory("qwen2-ct-w4a16").about(&json!({"model_type": model_type}));
    assert!(!normalizes(unquantised(), Value::Null));
    assert!(!normalizes(qwen("qwen2_moe"), Value::Null));
    assert!(normalizes(qwen("qwen3_next"), Value::Null));
    assert!(!normalizes(qwen("qwen3_next"), false.into()));
    assert!(normalizes(in_memory("mixtral-awq"), false.into()));

    let gpt_oss = without(unquantised(), "gate.").beside(&format!("{BLOCK}.router.weight"), zeros(&[3, 32]));
    let gpt_oss = gpt_oss.about(&json!({"model_type": "gpt_oss", "hidden_act": "anything"}));
    assert_eq!(read(&gpt_oss).gating(), Gating::Clamped { limit: 7.0, alpha: 1.702 });
    let gpt_oss = gpt_oss.about(&json!({"swiglu_limit": 3, "swiglu_alpha": 2.5}));
    assert_eq!(read(&gpt_oss).gating(), Gating::Clamped { limit: 3.0, alpha: 2.5 });
}

#[test]
fn a_multimodal_model_is_routed_by_its_language_model() {
    let mut model = unquantised();
    model.config = json!({"model_type": "internvl_chat", "llm_config": model.config});
    assert_eq!(read(&model).router().unwrap().selection().top_k, 2);
    model.config["llm_config"]["model_type"] = "llama4_text".into();
    assert_refused(&model, Unsupported, &["`llm_config.model_type` is `llama4_text`"]);
}

#[test]
fn a_scheme_that_is_unknown_or_unsound_is_refused_by_name() {
    for (keys, kind, words) in [
        (
            json!({"model_type": "phimoe"}),
            Unsupported,
            "`phimoe`, which is unsupported; lowbit reads the routing of mixtral",
        ),
        (json!({"model_type": null}), Malformed, "`model_type` is missing"),
        (json!({"scoring_func": "softmax"}), Unsupported, "`scoring_func` is `softmax`"),
        (
            json!({"topk_method": "group_limited_greedy"}),
            Unsupported,
            "`topk_method` is `group_limited_greedy`",
        ),
        (json!({"hidden_act": "gelu"}), Unsupported, "`hidden_act` is `gelu`"),
        (json!({"num_experts_per_tok": null}), Malformed, "`num_experts_per_tok` is missing"),
        (json!({"num_experts_per_tok": -2}), Malformed, "`num_experts_per_tok` is wrong"),
        (json!({"num_experts_per_tok": 4}), Malformed, "hold only 3 experts"),
        (json!({"routed_scaling_factor": null}), Malformed, "`routed_scaling_factor` is missing"),
        (json!({"n_group": 4}), Malformed, "into 4 equal groups"),
        (json!({"n_routed_experts": u64::MAX}), Malformed, "it has 6 rows"),
        (json!({"n_shared_experts": 0}), Unsupported, "shared_experts.down_proj"),
        (json!({"model_type": "qwen3_moe"}), Unsupported, "`scoring_func` is `sigmoid`"),
    ] {
        assert_refused(&in_memory("deepseek-v3-fp8-block").about(&keys), kind, &[words]);
    }
    let folder = unquantised().save();
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_error(Checkpoint::open(folder.path()).unwrap().moe(BLOCK), &["config.json", "missing"]);
}

#[test]
fn a_missing_part_is_refused_at_once() {
    for (name, part) in [
        ("deepseek-v3-fp8-block", "experts.5.up_proj"),
        ("deepseek-v3-fp8-block", "gate.e_score_correction_bias"),
        ("deepseek-v3-fp8-block", "shared_experts.gate_proj"),
        ("qwen2-ct-w4a16", "shared_expert_gate"),
        ("qwen3-ct-w4a16", "gate"),
    ] {
        assert_refused(&without(in_memory(name), part), NotFound, &[&format!("`{BLOCK}.{part}`")]);
    }
}

#[test]
fn a_tensor_that_the_scheme_does_not_apply_is_refused() {
    for part in [
        "gate.e_score_correction_bias",
        "expert_bias",
        "shared_experts.up_proj.weight",
        "experts.1.norm.weight",
    ] {
        let model = unquantised().beside(&format!("{BLOCK}.{part}"), zeros(&[3]));
        assert_refused(&model, Unsupported, &[part, "does not apply it"]);
    }
    let two = |model: Model| {
        model.about(&json!({"num_experts": 2})).beside(&format!("{BLOCK}.gate.weight"), zeros(&[2, 32]))
    };
    assert_refused(&two(unquantised()), Malformed, &["experts.2.gate_proj", "beyond the 2"]);
    assert_refused(
        &two(stacked(unquantised(), 3, &["weight"])),
        Malformed,
        &["gate_up_proj", "beyond the 2"],
    );
}

#[test]
fn a_router_that_is_quantised_or_does_not_fit_is_refused() {
    let model = qwen3(|shape, seed| int4(shape, 8).reseeded(seed).pack_quantized());
    let router = int4([3, 32], 8).pack_quantized();
    assert_refused(
        &without(model, "gate.").and(&format!("{BLOCK}.gate"), &router),
        Unsupported,
        &["it is int4"],
    );
    let with_router = |tensor| unquantised().beside(&format!("{BLOCK}.gate.weight"), tensor);
    assert_refused(&with_router(zeros(&[3, 31])), Malformed, &[BLOCK, "[3, 31]", "[3, 32]"]);
    assert_refused(
        &with_router(Tensor::floats(F32, &[3, 32], &[f32::NAN; 96])),
        Malformed,
        &["mlp.gate", "NaN"],
    );
}

#[test]
fn a_name_that_is_no_block_gets_the_nearest_that_are() {
    let dense = "model.layers.1.mlp";
    let folder = unquantised().beside(&format!("{dense}.down_proj.weight"), zeros(&[2, 2])).save();
    let model = Checkpoint::open(folder.path()).unwrap();
    assert_error(model.moe(dense), &["dense MLP", BLOCK]);
    assert_error(model.moe("layers.0.mlp"), &["no expert block", BLOCK]);
}

#[test]
fn damage_in_a_later_expert_shows_only_when_it_is_read() {
    let mut model = unquantised().beside(&format!("{BLOCK}.experts.1.up_proj.bias"), zeros(&[15]));
    for (projection, shape) in [("gate", [8, 32]), ("up", [8, 32]), ("down", [32, 8])] {
        model = model.beside(&format!("{BLOCK}.experts.2.{projection}_proj.weight"), zeros(&shape));
    }
    let folder = model.save();
    let model = Checkpoint::open(folder.path()).unwrap();
    let block = model.moe(BLOCK).unwrap();
    block.slice_experts(0..1).unwrap().load().unwrap();
    let Err(Error::Checkpoint(error)) = block.load() else { panic!("expert 1 was read") };
    assert_eq!(
        (error.kind(), error.tensor()),
        (Malformed, Some(&*format!("{BLOCK}.experts.1.up_proj.bias")))
    );
    assert_error(block.expert(2), &[BLOCK, "expert 2", "inner width of 8"]);
}

#[test]
fn a_rank_reads_nothing_of_another_ranks_experts() {
    let whole = read(&unquantised());
    let folder = unquantised().beside(&format!("{BLOCK}.experts.0.gate_proj.bias"), zeros(&[15])).save();
    let model = Checkpoint::open(folder.path()).unwrap();
    let part = model.moe_experts(BLOCK, 1..3).unwrap();
    assert_eq!(part.held_experts(), 1..3);
    (1..3).for_each(|id| assert_eq!(part.expert(id).unwrap(), whole.expert(id).unwrap()));
    assert_error(model.moe_experts(BLOCK, 0..1), &["experts.0.gate_proj.bias"]);
}

#[test]
fn a_slice_of_the_width_is_what_cutting_whole_experts_gives() {
    let folder = qwen3(|shape, seed| bytes(shape, [1, 1]).reseeded(seed).plain(BF16).with_bias()).save();
    let model = Checkpoint::open(folder.path()).unwrap();
    let plain = model.moe(BLOCK).unwrap();
    let schemes = [(Scheme::Int4, Some(8), 8), (Scheme::Int8, None, 1), (Scheme::Ternary, None, 1)];
    let quantised =
        schemes.map(|(scheme, size, multiple)| (plain.quantized(scheme, size).unwrap(), multiple));
    for (block, multiple) in quantised.into_iter().chain([(plain, 1)]) {
        assert_eq!(block.width_multiple().unwrap(), multiple);
        for columns in [0..8, 8..16] {
            let [read, cut] =
                [&block, &block.load().unwrap()].map(|of| of.slice_width(columns.clone()).unwrap());
            (0..3).for_each(|id| assert_eq!(read.expert(id).unwrap(), cut.expert(id).unwrap()));
        }
    }
    assert_error(model.moe_experts(BLOCK, 3..4), &["3..4", "within 0..3"]);
}
