//! A norm before every form of every operation.

use anyhow::ensure;
use lowbit::{ActivationScaling, DType};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::support::{ALIGNED, MISALIGNED, Rig, Trial, base_seed, cover, pairs};
use crate::variants::setting;

tests!(everywhere together: [random_cases_match_the_reference]);

mod fp8 {
    use super::*;
    tests!(everywhere together: [every_scaling_may_be_set_on_the_layer]);
}

mod inside {
    use super::*;
    tests!([emulator, cuda] together: [every_count_of_tokens_and_warps]);
}

fn random_cases_match_the_reference(rig: &Rig) {
    let seeds = Vec::from_iter((0..rig.effort(16, 60)).map(|index| 1000 * base_seed() + index));
    rig.each(&pairs(Op::ALL, &seeds), |device, &(op, seed)| {
        let rng = &mut SmallRng::seed_from_u64(seed + 100 * op as u64);
        let m = *[rng.random_range(1..=8), rng.random_range(9..=70)].choose(rng).expect("there are two");
        let ks = [rng.random_range(1..=9), rng.random_range(1..=700), 8 * rng.random_range(1..=300)];
        let shape = [m, rng.random_range(1..=80), *ks.choose(rng).expect("there are three")];
        // Small integers put many values exactly between two codes.
        let data = if rng.random_ratio(1, 4) { Data::Exact } else { Data::Real };
        let trial = Trial::of(device, &Spec::varied(op, shape, data, rng.random()).normed())?;
        trial.check(if rng.random_ratio(1, 4) { MISALIGNED } else { ALIGNED }, None).map(drop)
    });
}

/// The layer is built from weights that ask for another scaling than the one that it is then given.
fn every_scaling_may_be_set_on_the_layer(rig: &Rig) {
    use ActivationScaling::{Block, CappedToken, Static, Tensor, Token};
    let scalings = [Token, CappedToken(1.75), Block, Tensor, Static(0.004)];
    rig.each(&pairs(&scalings, &[3, 20]), |device, &(scaling, m)| {
        let spec = |scaling| {
            let mut spec = Spec::new(Op::Fp8, [m, 40, 328], Data::Real, base_seed()).normed();
            spec.x_scaling = scaling;
            spec
        };
        let mut case = Case::generate(&spec(scaling))?;
        let other = Case::generate(&spec(if scaling == Token { Tensor } else { Token }))?;
        (case.x, case.norm) = (other.x.clone(), other.norm.clone());
        let mut trial = Trial::new(device, case)?;
        trial.layer = Trial::new(device, other)?.layer.activation_scaling(scaling);
        trial.check(ALIGNED, None).map(drop)
    });
}

/// How a product's warps share the tokens depends on both counts, and K decides how many rounds of loads they make.
fn every_count_of_tokens_and_warps(rig: &Rig) {
    let most_slices = rig.effort(2, u32::MAX);
    let shapes = [[1, 4104], [2, 8], [3, 1032], [4, 2568], [5, 520], [6, 136], [7, 1160], [8, 2056]];
    rig.each(&pairs(&[Op::Ternary, Op::Swiglu, Op::Sparse], &shapes), |device, &(op, [m, k])| {
        let mut spec = Spec::new(op, [m, 200, k], Data::Real, base_seed() + m as u64).normed();
        spec.x = if m % 2 == 0 { DType::F16 } else { DType::Bf16 };
        let trial = Trial::of(device, &spec)?;
        let mut choices = trial.choices(ALIGNED)?;
        choices.retain(|choice| {
            choice.to_string().ends_with(" quantizes") && setting(choice, "slices") <= most_slices
        });
        ensure!(!choices.is_empty(), "no product applies the norm itself");
        cover(&choices).into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
    });
}
