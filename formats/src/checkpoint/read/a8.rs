//! What compressed-tensors says of the 8-bit x of integer weights.

use super::fp8::static_scale;
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::{A8Input, A8Weights, Int8Scaling, IntWeights, Weights};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ByteInput {
    Dynamic(A8Input),
    StaticInt8 { symmetric: bool },
    StaticE4m3,
}

impl ByteInput {
    /// Whether the layer has the tensors that calibration would have left.
    pub fn fits(self, layer: &Layer) -> bool {
        matches!(self, Self::Dynamic(_)) || layer.peek("input_scale").is_some()
    }

    pub fn apply(self, layer: &Layer, weights: IntWeights) -> Result<Weights> {
        let input = match self {
            Self::Dynamic(input) => input,
            Self::StaticE4m3 => A8Input::E4m3(static_scale(layer)?),
            Self::StaticInt8 { symmetric } => A8Input::Int8(calibrated(layer, symmetric)?),
        };
        layer.checked(A8Weights::new(weights, input)).map(Weights::from)
    }
}

fn calibrated(layer: &Layer, symmetric: bool) -> Result<Int8Scaling> {
    let mut zero_point = 0;
    if !symmetric {
        let stored = layer.required("input_zero_point")?.shaped(&[1], "static activations")?;
        let value = stored.integers()?[0];
        zero_point = value
            .try_into()
            .map_err(|_| stored.malformed(format_args!("it is {value}, which int8 cannot hold")))?;
    }
    let stored = layer.required("input_scale")?.shaped(&[1], "static activations")?;
    Int8Scaling::Static { scale: stored.finite()?[0], zero_point }
        .validated()
        .map_err(|error| stored.malformed(error))
}
