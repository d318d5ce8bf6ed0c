//! The tokens of an expert block's case, and their experts.

use rand::Rng;
use rand::seq::{SliceRandom, index};

use super::draw::Draw;
use super::{MoeSpec, Tensor, Traffic, inputs};
use crate::moe::Router;
use crate::op::RmsNorm;
use crate::{Result, buffer, reference};

/// Real routers leave at most about three tokens in four undecided, so this many draws settle millions.
const DRAWS_OF_A_TOKEN: usize = 64;

/// `[rows, H]` values, with rows of different sizes.
pub(super) fn tokens(spec: &MoeSpec, rows: usize, draw: &mut Draw) -> Result<Vec<f32>> {
    inputs::values([rows, spec.shape[1]], draw, |_, row, draw| {
        let size = draw.rng.random_range(0.5..2.0);
        row.iter_mut().for_each(|value| *value *= size);
    })
}

/// Tokens that each have only one correct choice, or `None` if this router has experts that stay too close.
pub(super) fn decided_tokens(
    spec: &MoeSpec,
    router: &Router,
    norm: Option<&RmsNorm>,
    draw: &mut Draw,
) -> Result<Option<Vec<f32>>> {
    let [m, hidden, _] = spec.shape;
    let mut x = buffer::try_zeroed(m * hidden)?;
    let mut open = buffer::try_collect(m, 0..m)?;
    for _ in 0..DRAWS_OF_A_TOKEN {
        let drawn = tokens(spec, open.len(), draw)?;
        for (&row, values) in open.iter().zip(drawn.chunks(hidden)) {
            x[row * hidden..][..hidden].copy_from_slice(values);
        }
        let rounded = Tensor::new(spec.x, [open.len(), hidden], &drawn)?;
        open = reference::routing(router, rounded.as_matrix(), norm)?
            .undecided()
            .iter()
            .map(|&at| open[at])
            .collect();
        if open.is_empty() {
            return Ok(Some(x));
        }
    }
    Ok(None)
}

/// The caller's `[M, top_k]` ids and weights, which are empty where the router chooses.
pub(super) fn choices(spec: &MoeSpec, draw: &mut Draw) -> Result<(Vec<i32>, Vec<f32>)> {
    let MoeSpec { shape: [m, ..], experts, top_k, traffic, .. } = *spec;
    let rng = &mut draw.rng;
    let mut by_popularity = Vec::from_iter(0..experts as i32);
    by_popularity.shuffle(rng);
    let mut ids = buffer::try_with_capacity(m * top_k)?;
    for _ in 0..m {
        let places = match traffic {
            Traffic::Router => Vec::new(),
            Traffic::Even => index::sample(rng, experts, top_k).into_vec(),
            Traffic::Skewed => index::sample_weighted(rng, experts, |place| 1.0 / (place + 1) as f64, top_k)
                .expect("every weight is above zero")
                .into_vec(),
            Traffic::Same => (0..top_k).collect(),
            Traffic::Awkward => (0..top_k).map(|_| rng.random_range(0..experts.min(top_k + 1))).collect(),
        };
        ids.extend(places.into_iter().map(|place| by_popularity[place]));
    }
    let mut weights =
        buffer::try_collect(ids.len(), ids.iter().map(|_| rng.random_range(0.5..1.5) / top_k as f32))?;
    if traffic == Traffic::Awkward {
        // The first place keeps its expert, since a case with none at all would prove nothing.
        for (id, weight) in ids.iter_mut().zip(&mut weights).skip(1) {
            match rng.random_range(0..4) {
                0 => (*id, *weight) = (-1, f32::NAN),
                1 => *weight = -*weight,
                _ => {}
            }
        }
    }
    Ok((ids, weights))
}
