//! Giving a layer a norm, and what is refused.

use anyhow::{Result, ensure};
use lowbit::{DType, Error};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::RmsNorm;

use crate::support::{ALIGNED, Rig, Trial, base_seed, takes_ready_x};

tests!(everywhere together: [
    the_last_norm_applies_and_only_to_its_own_layer,
    bad_weights_and_epsilons_are_refused,
    quantised_x_is_refused,
]);

const K: usize = 136;

fn spec(op: Op) -> Spec {
    Spec::new(op, [3, 24, K], Data::Real, base_seed())
}

fn refused<T>(result: Result<T, Error>, words: &str) -> Result<()> {
    let message = result.err().map(|error| error.to_string());
    ensure!(message.as_ref().is_some_and(|message| message.contains(words)), "{message:?} lacks {words:?}");
    Ok(())
}

fn the_last_norm_applies_and_only_to_its_own_layer(rig: &Rig) {
    rig.each(Op::ALL, |device, &op| {
        let mut spec = spec(op);
        (spec.alpha, spec.act_scale) = (true, true);
        let plain = Trial::of(device, &spec)?;
        let weight = Vec::from_iter((0..K).map(|column| column as f32 / 64.0 - 1.5));
        let plus_one = Vec::from_iter(weight.iter().map(|weight| weight + 1.0));
        let first = plain.layer.clone().rms_norm(&weight, 0.5)?;
        let second = first.clone().rms_norm_one_plus(&weight, 0.25)?;
        ensure!(second.device_bytes() == first.device_bytes(), "the first norm is kept");
        ensure!(second.describe(3)?.contains("norm") && !plain.layer.describe(3)?.contains("norm"));
        for (layer, norm) in [(first, RmsNorm::new(&weight, 0.5)?), (second, RmsNorm::new(&plus_one, 0.25)?)]
        {
            let mut case = plain.case.clone();
            case.norm = Some(norm);
            Trial { layer, ..Trial::new(device, case)? }.check(ALIGNED, None)?;
        }
        plain.check(ALIGNED, None).map(drop)
    });
}

fn bad_weights_and_epsilons_are_refused(rig: &Rig) {
    rig.each(&[lowbit::Linear::rms_norm, lowbit::Linear::rms_norm_one_plus], |device, set| {
        let layer = Trial::of(device, &spec(Op::Int4))?.layer;
        for length in [0, K - 1, K + 1] {
            let words = format!("the norm's weight has {length} elements, but this shape needs {K}");
            refused(set(layer.clone(), &vec![1.0; length], 1e-6), &words)?;
        }
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut weight = [1.0; K];
            weight[7] = bad;
            refused(set(layer.clone(), &weight, 1e-6), "element 7 of the norm's weight")?;
        }
        for epsilon in [-1e-30, f32::NAN, f32::INFINITY] {
            refused(set(layer.clone(), &[1.0; K], epsilon), "must be finite and not negative")?;
        }
        Ok(())
    });
}

fn quantised_x_is_refused(rig: &Rig) {
    let ops = Vec::from_iter(Op::ALL.iter().copied().filter(|&op| takes_ready_x(op)));
    rig.each(&ops, |device, &op| {
        let mut spec = spec(op);
        spec.x = if op == Op::Ternary { DType::I8 } else { DType::E4m3 };
        let trial = Trial::new(device, Case::generate(&spec)?)?;
        let (staged, layer) = (trial.stage(ALIGNED)?, trial.layer.clone().rms_norm(&[1.0; K], 1e-6)?);
        // SAFETY: `staged` holds this layer's operands, and dropping them waits for any work.
        let launched = unsafe { layer.launch(&staged.launch(device.stream().raw())) };
        refused(launched, "quantised already, but this layer has a norm")
    });
}
