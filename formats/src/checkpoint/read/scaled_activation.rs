//! AutoAWQ's `mlp.act.scales`, which divides the input of an MLP's second layer.

use crate::Weights;
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::shards::Shards;
use crate::checkpoint::tensor::StoredTensor;

/// What models call the module between an MLP's layers.
const ACTIVATIONS: [&str; 6] = ["act", "act_fn", "activation", "activation_fn", "gelu", "gelu_impl"];
const FIRST_LAYERS: [&str; 7] =
    ["c_fc", "dense_h_to_4h", "fc1", "fc_in", "gate_proj", "gate_up_proj", "up_proj"];
pub(super) const SECOND_LAYERS: [&str; 6] = ["c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out", "w2"];

/// An MLP's tensors of this kind.
pub(in crate::checkpoint) fn activation_scales<'a>(
    shards: &'a Shards,
    mlp: &str,
) -> impl Iterator<Item = StoredTensor<'a>> {
    ACTIVATIONS.iter().filter_map(move |activation| shards.get(&format!("{mlp}.{activation}.scales")))
}

pub(super) fn apply(layer: &Layer, shards: &Shards, mut weights: Weights) -> Result<Weights> {
    let Some((mlp, own)) = layer.name.rsplit_once('.') else { return Ok(weights) };
    let is_second = SECOND_LAYERS.contains(&own);
    for stored in activation_scales(shards, mlp) {
        let (shape, window) = layer.extent(&weights);
        let fitted = stored.shaped(&[shape[1]], super::Shape(shape));
        if FIRST_LAYERS.contains(&own) || (!is_second && fitted.is_err()) {
            continue;
        }
        let factors = fitted?.reciprocals()?;
        weights = match weights {
            unchanged if factors.iter().all(|&factor| factor == 1.0) => unchanged,
            Weights::Int(int) if is_second && int.act_scale().is_none() => int
                .with_act_scale(factors[window.columns].to_vec())
                .map_err(|error| stored.refused(error))?
                .into(),
            _ => {
                return Err(stored.unsupported(format_args!(
                    "it could divide the input of `{}`; lowbit applies it only to int4 and int8 layers named {}",
                    layer.name,
                    SECOND_LAYERS.join(", ")
                )));
            }
        };
    }
    Ok(weights)
}
