//! How x is scaled on its way to int8, for integer weights. BitNet has a rule of its own.

use crate::number::{absmax, nearest};
use crate::{Error, Result};

/// x becomes `q = clamp(round(x / s + z), -128, 127)`, with ties to even, and stands for `(q - z) * s`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Int8Scaling {
    /// For each token, `s = absmax / 127.5` and z is 0.
    Token,
    /// For each token, s and z spread the codes from its least value to its greatest, with 0 among them.
    AsymmetricToken,
    /// Calibrated beforehand: a checkpoint's `input_scale` and `input_zero_point`.
    Static {
        /// s.
        scale: f32,
        /// z.
        zero_point: i8,
    },
}

impl Int8Scaling {
    pub(crate) fn validated(self) -> Result<Self> {
        match self {
            Self::Static { scale, .. } if !(scale.is_normal() && scale > 0.0) => Err(Error::Invalid(
                format!("the input scale is {scale}, but must be finite and above zero, and not subnormal"),
            )),
            Self::Token | Self::AsymmetricToken | Self::Static { .. } => Ok(self),
        }
    }

    /// z, where every token has the same one, and otherwise 0.
    pub(crate) fn fixed_zero_point(self) -> i8 {
        match self {
            Self::Static { zero_point, .. } => zero_point,
            Self::Token | Self::AsymmetricToken => 0,
        }
    }

    /// Turns a token into `q - z`, and returns s. A NaN stays NaN.
    pub(crate) fn round_token(self, values: &mut [f32]) -> f32 {
        let (scale, zero_point) = match self {
            Self::Token => ((absmax(values) / 127.5).max(f32::MIN_POSITIVE), 0.0),
            Self::AsymmetricToken => {
                let (low, high) =
                    values.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
                spanning(low.into(), high.into())
            }
            Self::Static { scale, zero_point } => (scale, zero_point.into()),
        };
        for value in values {
            *value = nearest((*value / scale + zero_point).clamp(-128.0, 127.0)) - zero_point;
        }
        scale
    }

    /// One scaling for layers that share x: for static ones, the finest that covers both ranges. `None` where they are
    /// of different kinds.
    pub(crate) fn shared_with(self, other: Self) -> Option<Self> {
        if self == other {
            return Some(self);
        }
        let (Self::Static { scale: s, zero_point: z }, Self::Static { scale: t, zero_point: w }) =
            (self, other)
        else {
            return None;
        };
        if z == w {
            return Some(Self::Static { scale: s.max(t), zero_point: z });
        }
        let ends = |code: f64| [(code - f64::from(z)) * f64::from(s), (code - f64::from(w)) * f64::from(t)];
        let (lows, highs) = (ends(-128.0), ends(127.0));
        let (scale, zero_point) = spanning(lows[0].min(lows[1]), highs[0].max(highs[1]));
        Some(Self::Static { scale, zero_point: zero_point as i8 })
    }
}

/// s and z for a range that holds 0. It is in f64, where its width cannot overflow.
fn spanning(low: f64, high: f64) -> (f32, f32) {
    let scale = (((high - low) / 255.0) as f32).clamp(f32::MIN_POSITIVE, f32::MAX);
    (scale, nearest((-128.0 - (low / f64::from(scale)) as f32).clamp(-128.0, 127.0)))
}
