//! Stacks of experts, and each architecture's routing.

use lowbit_formats::moe::{Gating, Selection};

use crate::file::File;
use crate::model::{assert_error, rows};

/// Four experts with H = 2 and I = 1, of which a token takes two.
pub fn block(architecture: &str) -> File {
    File::of(architecture)
        .size(&format!("{architecture}.expert_count"), 4)
        .size(&format!("{architecture}.expert_used_count"), 2)
        .counting("blk.0.ffn_norm.weight", &[2], 0.0)
        .counting("blk.0.ffn_gate_inp.weight", &[4, 2], 0.0)
        .counting("blk.0.ffn_gate_exps.weight", &[4, 1, 2], 100.0)
        .counting("blk.0.ffn_up_exps.weight", &[4, 1, 2], 200.0)
        .counting("blk.0.ffn_down_exps.weight", &[4, 2, 1], 300.0)
}

fn with_shared(file: File) -> File {
    file.counting("blk.0.ffn_gate_shexp.weight", &[3, 2], 400.0)
        .counting("blk.0.ffn_up_shexp.weight", &[3, 2], 500.0)
        .counting("blk.0.ffn_down_shexp.weight", &[2, 3], 600.0)
}

pub fn deepseek() -> File {
    with_shared(block("deepseek2"))
        .size("deepseek2.expert_shared_count", 1)
        .size("deepseek2.expert_gating_func", 2)
        .key("deepseek2.expert_weights_norm", 7, [1])
        .key("deepseek2.expert_weights_scale", 6, 2.5f32.to_le_bytes())
        .size("deepseek2.expert_group_count", 2)
        .size("deepseek2.expert_group_used_count", 1)
        .counting("blk.0.exp_probs_b.bias", &[4], 1.0)
}

#[test]
fn the_architecture_decides_the_routing() {
    let gated = |architecture| {
        with_shared(block(architecture)).counting("blk.0.ffn_gate_inp_shexp.weight", &[2], 700.0)
    };
    let mut grouped = Selection::sigmoid(2, true);
    (grouped.scale, grouped.groups, grouped.kept_groups) = (2.5, 2, 1);
    grouped.correction = Some(vec![1.0, 2.0, 3.0, 4.0]);
    let shared_gate = Some(Some(vec![vec![700.0, 701.0]]));
    for (file, selection, shared) in [
        (block("llama"), Selection::softmax(2, true), None),
        (block("qwen3moe"), Selection::softmax(2, true), None),
        (gated("qwen2moe"), Selection::softmax(2, false), shared_gate.clone()),
        (gated("qwen3next"), Selection::softmax(2, true), shared_gate),
        (block("deepseek2"), Selection::softmax(2, false), None),
        (deepseek(), grouped, Some(None)),
    ] {
        let model = file.open().unwrap();
        assert_eq!((model.moe_names(), model.other_matrices()), (vec!["blk.0"], vec![]));
        let block = model.moe("model.layers.0.mlp").unwrap();
        assert_eq!((block.router().unwrap().selection(), block.gating()), (&selection, Gating::SWIGLU));
        assert_eq!(block.shared_expert().map(|shared| shared.gate().map(rows)), shared);
        if let Some(shared) = block.shared_expert().map(|shared| shared.expert()) {
            assert_eq!(
                [shared.gate(), shared.up(), shared.down()].map(|layer| rows(layer)[0][0]),
                [400.0, 500.0, 600.0]
            );
        }
        let last = block.expert(3).unwrap();
        assert_eq!(
            [last.gate(), last.up(), last.down()].map(|layer| rows(layer).concat()),
            [[106.0, 107.0], [206.0, 207.0], [306.0, 307.0]]
        );
    }
}

#[test]
fn gpt_oss_has_its_biases_and_clamp() {
    let file = block("gpt-oss")
        .counting("blk.0.ffn_gate_inp.bias", &[4], 10.0)
        .counting("blk.0.ffn_gate_exps.bias", &[4, 1], 20.0)
        .counting("blk.0.ffn_up_exps.bias", &[4, 1], 30.0)
        .counting("blk.0.ffn_down_exps.bias", &[4, 2], 40.0);
    let model = file.open().unwrap();
    let block = model.moe("blk.0").unwrap();
    assert_eq!(block.gating(), Gating::Clamped { limit: 7.0, alpha: 1.702 });
    assert_eq!(block.router().unwrap().weights().bias().unwrap(), [10.0, 11.0, 12.0, 13.0]);
    let expert = block.expert(2).unwrap();
    assert_eq!(
        [expert.gate(), expert.up(), expert.down()].map(|layer| layer.bias().unwrap()).concat(),
        [22.0, 32.0, 44.0, 45.0]
    );
}

#[test]
fn a_joint_stack_has_gates_rows_first() {
    let joint = |rows| block("qwen3moe").counting("blk.0.ffn_gate_up_exps.weight", &[4, rows, 2], 0.0);
    let alone = |rows| joint(rows).without("blk.0.ffn_gate_exps.weight").without("blk.0.ffn_up_exps.weight");
    let model = alone(2).open().unwrap();
    let expert = model.moe("blk.0").unwrap().expert(1).unwrap();
    assert_eq!([expert.gate(), expert.up()].map(|layer| rows(layer).concat()), [[4.0, 5.0], [6.0, 7.0]]);
    assert_eq!(&model.linear("model.layers.0.mlp.experts.1.up_proj").unwrap(), expert.up());
    assert_error(joint(2).open(), &["ambiguous"]);
    assert_error(alone(3).open().unwrap().moe("blk.0"), &["3 outputs"]);
}

#[test]
fn blocks_that_do_not_add_up_are_refused() {
    let qwen = || block("qwen3moe");
    for (file, phrases) in [
        (block("grok"), ["`grok`", "qwen3moe"]),
        (qwen().size("qwen3moe.expert_count", 5), ["4 experts", "`expert_count` is 5"]),
        (qwen().size("qwen3moe.expert_used_count", 5), ["top_k", "5"]),
        (qwen().size("qwen3moe.expert_gating_func", 2), ["qwen3moe.expert_", "routing"]),
        (deepseek().size("deepseek2.expert_gating_func", 3), ["expert_gating_func", "`3`"]),
        (qwen().without("blk.0.ffn_up_exps.weight"), ["no layer", "experts.0.up_proj"]),
        (qwen().counting("blk.0.ffn_gate_inp.weight", &[3, 2], 0.0), ["router", "[3, 2]"]),
        (qwen().tensor("blk.0.ffn_gate_inp.weight", &[4, 32], 8, vec![0; 4 * 34]), ["Q8_0", "unquantised"]),
        (with_shared(qwen()), ["shexp", "does not apply"]),
        (block("qwen2moe"), ["no layer", "shexp"]),
        (qwen().counting("blk.0.exp_probs_b.bias", &[4], 0.0), ["exp_probs_b", "does not apply"]),
        (qwen().counting("blk.0.ffn_up_exps.scale", &[4], 0.0), ["ffn_up_exps.scale", "does not apply"]),
        (qwen().counting("blk.0.ffn_up_exps.bias", &[3], 0.0), ["ffn_up_exps.bias", "[4, 1]"]),
    ] {
        assert_error(file.open().unwrap().moe("blk.0"), &phrases);
    }
    assert_error(qwen().open().unwrap().moe("blk.1"), &["no expert block", "`blk.0`"]);
}
