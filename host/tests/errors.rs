//! Which error a caller gets.

use lowbit::formats::moe::Expert;
use lowbit::{Checkpoint, Device, Error, Moe, MoeWeights, formats};

/// What loading a block gives when its second expert fails so.
fn loading_error(failure: formats::Error) -> Error {
    let model = Checkpoint::open("../formats/testdata/moe/qwen2-ct-w4a16").unwrap();
    let sound = model.moe("model.layers.0.mlp").unwrap();
    let read = |id| if id == 1 { Err(failure.clone()) } else { Ok(Expert::clone(&*sound.expert(id)?)) };
    let block = MoeWeights::lazy([sound.expert_count(), sound.hidden_size(), sound.width()], read).unwrap();
    Moe::new(&Device::cpu(), &block).unwrap_err()
}

#[test]
fn a_later_expert_that_its_checkpoint_cannot_give_is_a_checkpoint_error() {
    let unreadable = Checkpoint::open("no such model").unwrap_err();
    let error = loading_error(unreadable.clone().into());
    assert!(matches!(&error, Error::Checkpoint(found) if *found == unreadable), "{error:?}");
}

#[test]
fn any_other_fault_of_an_expert_is_a_format_error() {
    let invalid = formats::Error::Invalid("planted".into());
    let error = loading_error(invalid.clone());
    assert!(matches!(&error, Error::Format(found) if *found == invalid), "{error:?}");
}

#[test]
fn a_subnormal_scale_is_refused_as_that() {
    let x = Device::cpu().upload(&[lowbit::bf16::ONE; 4], [1, 4]).unwrap();
    let error = x.quantize_fp8(lowbit::ActivationScaling::Static(1e-40)).unwrap_err();
    assert!(error.to_string().contains("subnormal"), "{error}");
}
