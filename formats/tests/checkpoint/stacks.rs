//! Experts that share a 3-D tensor read as if each were stored alone.

use lowbit_formats::ActivationScaling;
use lowbit_formats::checkpoint::Checkpoint;
use lowbit_formats::checkpoint::Dtype::{BF16, F32, I32, U8};
use serde_json::json;

use crate::model::{LAYER, Model, Tensor, assert_error, check_slices, rows};
use crate::samples::{WHOLE, bytes};

const BLOCK: &str = "model.layers.0.mlp";

/// Three experts that differ, from a way to write one.
fn three(
    shape: [usize; 2],
    block: [usize; 2],
    write: impl Fn(crate::samples::Sample) -> Model,
) -> Vec<Model> {
    (0..3).map(|seed| write(bytes(shape, block).reseeded(seed))).collect()
}

/// Checks each projection of each expert, given the place of its `row`th row among the stored ones.
#[track_caller]
fn check(model: &Model, experts: &[Model], projections: &[&str], source: impl Fn(usize, usize) -> usize) {
    let folder = model.save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let mut stored_bytes = 0;
    for (index, expert) in experts.iter().enumerate() {
        for (which, projection) in projections.iter().enumerate() {
            let name = format!("{BLOCK}.experts.{index}.{projection}");
            assert!(checkpoint.layer_names().contains(&&*name), "{name} is not listed");
            let weights = checkpoint.linear(&name).unwrap();
            let own = (0..expert.expected.len() / projections.len()).map(|row| source(which, row));
            assert!(rows(&weights).iter().eq(own.clone().map(|row| &expert.expected[row])), "{name}");
            let bias = expert.expected_bias.as_ref().map(|bias| own.map(|row| bias[row]).collect::<Vec<_>>());
            assert_eq!(weights.bias(), bias.as_deref(), "{name}");
            check_slices(&checkpoint, &name, "a stack");
            stored_bytes += checkpoint.stored_bytes(&name).unwrap();
        }
    }
    assert_eq!(stored_bytes, model.tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>());
    assert_eq!(checkpoint.other_matrices(), [""; 0]);
}

#[test]
fn every_format_reads_in_every_layout() {
    // Square, so that only the model's type tells the orientation. Gate ends inside a block of scales.
    let shape = [200, 200];
    let formats = [
        three(shape, [1, 1], |sample| sample.plain(BF16)),
        three(shape, [1, 1], |sample| sample.plain(F32).with_bias()),
        three(shape, [128, 128], |sample| sample.block_fp8().with_bias()),
        three([400, 136], [128, 128], |sample| sample.block_fp8()),
        three(shape, [WHOLE; 2], |sample| sample.block_fp8()),
        three(shape, [1, WHOLE], |sample| sample.block_fp8()),
        three(shape, [WHOLE; 2], |sample| sample.block_fp8().set("weight_block_size", json!([128, 128]))),
        three(shape, [1, WHOLE], |sample| sample.fbgemm()),
        three(shape, [128, 128], |sample| sample.float_quantized()),
    ];
    for experts in &formats {
        let half = experts[0].expected.len() / 2;
        for (config, transposed, interleaved) in [
            (json!({"model_type": "qwen3_moe"}), false, false),
            (json!({"model_type": "qwen3_vl_moe"}), true, false),
            (json!({"model_type": "llama4_text"}), true, false),
            (json!({"model_type": "internvl", "text_config": {"model_type": "gpt_oss"}}), true, true),
        ] {
            let stack =
                |name| Model::stack(&format!("{BLOCK}.experts.{name}"), experts, transposed).about(&config);
            check(&stack("down_proj"), experts, &["down_proj"], |_, row| row);
            let source = |which, row| if interleaved { 2 * row + which } else { which * half + row };
            check(&stack("gate_up_proj"), experts, &["gate_proj", "up_proj"], source);
        }
    }
}

#[test]
fn the_configs_sizes_overrule_the_model_type_where_they_leave_no_doubt() {
    let config =
        json!({"model_type": "qwen3_vl_moe", "text_config": {"hidden_size": 16, "moe_intermediate_size": 8}});
    let [gate_up, down] = [[16, 16], [16, 8]].map(|shape| three(shape, [1, 1], |sample| sample.plain(BF16)));
    for transposed in [false, true] {
        let mut model = Model::stack(&format!("{BLOCK}.experts.gate_up_proj"), &gate_up, transposed);
        model.tensors.extend(Model::stack(&format!("{BLOCK}.experts.down_proj"), &down, transposed).tensors);
        let folder = model.about(&config).save();
        let read = |name| {
            rows(&Checkpoint::open(folder.path()).unwrap().linear(&format!("{BLOCK}.{name}")).unwrap())
        };
        assert_eq!(read("experts.1.down_proj"), down[1].expected);
        assert_eq!(read("experts.2.up_proj"), gate_up[2].expected[8..]);
    }
}

#[test]
fn gate_and_up_may_have_been_quantised_apart() {
    for block in [[WHOLE; 2], [128, 128]] {
        let parts = three([40, 256], block, |sample| sample.block_fp8());
        let experts = [0, 1].map(|first| Model::joined(&parts[first..first + 2]));
        let model = Model::stack(&format!("{BLOCK}.experts.gate_up_proj"), &experts, false);
        check(&model, &experts, &["gate_proj", "up_proj"], |which, row| which * 40 + row);
    }
}

#[test]
fn granites_stacks_have_the_usual_names() {
    let experts = three([8, 4], [1, 1], |sample| sample.plain(BF16));
    let mut model = Model::stack("block_sparse_moe.input_linear.weight", &experts, false);
    model.tensors.extend(Model::stack("block_sparse_moe.output_linear.weight", &experts, false).tensors);
    let folder = model.save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let read = |name| rows(&checkpoint.linear(&format!("block_sparse_moe.experts.{name}")).unwrap());
    assert_eq!(read("2.gate_proj"), experts[2].expected[..4]);
    assert_eq!(read("1.down_proj"), experts[1].expected);
}

#[test]
fn a_stack_gives_experts_each_with_its_static_scale() {
    let experts = three([8, 16], [WHOLE; 2], |sample| sample.block_fp8());
    let stack = format!("{BLOCK}.experts.down_proj");
    let folder = Model::stack(&stack, &experts, false)
        .set("activation_scheme", "static")
        .beside(&format!("{stack}_activation_scale"), Tensor::floats(F32, &[3], &[0.5, 2.0, 1.0]))
        .save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let first = checkpoint.linear(&format!("{BLOCK}.experts.0.down_proj")).unwrap();
    assert_eq!(first.activations(), Some(ActivationScaling::Static(0.5)));
    let all = checkpoint.experts(&format!("{BLOCK}.experts"), "down_proj").unwrap();
    assert!(all.as_slice().iter().map(rows).eq(experts.into_iter().map(|expert| expert.expected)));
}

#[test]
fn stacks_that_do_not_add_up_are_refused() {
    let (stack, name) = (format!("{BLOCK}.experts.gate_up_proj"), format!("{BLOCK}.experts.0.up_proj"));
    let experts = three([256, 128], [128, 128], |sample| sample.block_fp8());
    let (sound, scales) = (Model::stack(&stack, &experts, false), format!("{stack}_scale_inv"));
    let odd = three([5, 4], [1, 1], |sample| sample.plain(BF16));
    let blocks = Tensor::integers(U8, &[1, 2, 1, 16], [0; 32]);
    for (model, phrases) in [
        (
            sound.clone().beside(&scales, Tensor::floats(F32, &[2, 1, 1], &[1.0; 2])),
            [&*scales, "number of experts"],
        ),
        (Model::stack(&stack, &odd, false), [&*stack, "5 outputs"]),
        (sound.clone().and(&name, &experts[0]), [&*stack, "ambiguous"]),
        (
            Model::default().set("quant_method", "mxfp4").beside(&format!("{stack}_blocks"), blocks),
            ["gate_up_proj_blocks", "`mxfp4`"],
        ),
    ] {
        let folder = model.save();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        assert!(checkpoint.layer_names().contains(&&*name));
        assert_error(checkpoint.linear(&name), &phrases);
    }
}

#[test]
fn matrices_of_no_layer_are_listed() {
    let ones = |shape: &[usize]| Tensor::integers(I32, shape, vec![1; shape.iter().product()]);
    let folder = (bytes([8, 8], [1, 4]).gptq("gptq"))
        .beside("conv1d.weight", ones(&[4, 1, 2]))
        .beside("marlin.B", ones(&[2, 2]))
        .beside("moe.switch.weight", ones(&[2, 2, 2]))
        .beside("norm.weight", ones(&[1, 8]))
        .save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(checkpoint.layer_names(), [LAYER, "norm"]);
    assert_eq!(checkpoint.other_matrices(), ["conv1d.weight", "marlin.B", "moe.switch.weight"]);
}
