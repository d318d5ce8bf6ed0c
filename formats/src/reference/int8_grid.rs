//! The 256 values to which a W8A8 layer rounds a token.

use super::scaled::Scaled;
use crate::Int8Scaling;

pub(super) struct Int8Grid {
    pub step: f32,
    /// The code of zero.
    origin: f32,
    /// Whether it was fitted to the token, and so moves with it.
    is_dynamic: bool,
}

impl Int8Grid {
    pub fn for_token(values: &[f32], scaling: Int8Scaling) -> Self {
        let below = f64::from(values.iter().fold(0f32, |most, value| most.max(-value)));
        let above = f64::from(values.iter().fold(0f32, |most, value| most.max(*value)));
        let step_over = |width: f64| ((width / 255.0) as f32).max(f32::MIN_POSITIVE);
        match scaling {
            Int8Scaling::Token => {
                Self { step: step_over(2.0 * below.max(above)), origin: 0.0, is_dynamic: true }
            }
            Int8Scaling::AsymmetricToken => {
                let step = step_over(below + above);
                let origin = ((below / f64::from(step)) as f32 - 128.0).round_ties_even().min(127.0);
                Self { step, origin, is_dynamic: true }
            }
            Int8Scaling::Static { scale, zero_point } => {
                Self { step: scale, origin: zero_point.into(), is_dynamic: false }
            }
        }
    }

    /// What each value stands for once it is rounded.
    pub fn snapped(&self, values: &[f32]) -> Scaled {
        let code = |value: f32| self.unclamped_code(value).clamp(-128.0, 127.0);
        Scaled::new(values.iter().map(|&value| self.stands_for(code(value))), |_| 1.0)
    }

    /// How far a value's rounding may move if the value is off by this share.
    pub fn doubt(&self, value: f32, share: f32) -> f64 {
        // A dynamic grid's ends are in doubt just when its extreme values are.
        let beyond = f32::from(u8::from(self.is_dynamic));
        let code = |value: f32| self.unclamped_code(value).clamp(-128.0 - beyond, 127.0 + beyond);
        f64::from((code(value * (1.0 + share)) - code(value * (1.0 - share))).abs()) * f64::from(self.step)
    }

    /// The values beyond which a token is cut off, by more than a rounding.
    pub fn saturation(&self) -> [f64; 2] {
        if self.is_dynamic {
            [f64::NEG_INFINITY, f64::INFINITY]
        } else {
            [-128.0, 127.0].map(|code| self.stands_for(code))
        }
    }

    fn unclamped_code(&self, value: f32) -> f32 {
        (value / self.step + self.origin).round_ties_even()
    }

    fn stands_for(&self, code: f32) -> f64 {
        f64::from(code - self.origin) * f64::from(self.step)
    }
}
