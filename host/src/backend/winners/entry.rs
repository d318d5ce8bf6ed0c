//! One winner, and the keys by which a call finds it.

use std::fmt::{self, Write};

use lowbit_kernels::catalog::{PRODUCTS, Product};
use lowbit_kernels::layout::{Record, TILE_ROWS};
use lowbit_kernels::params::Number;
use serde::{Deserialize, Serialize};

use crate::backend::choice::Choice;
use crate::backend::task::{Request, Shape, Task};

/// Entry names, in order, and the hashes of their PTX.
static FINGERPRINTS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/fingerprints.rs"));

/// The winner of one call of one sort of layer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub(super) layer: String,
    /// The call's types and arithmetic.
    pub(super) call: u64,
    pub(super) m: u32,
    choice: String,
    /// The fingerprint of the kernel that was timed. Without one, it is of a build that hashed only all kernels
    /// together, and every kernel has changed since then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
}

/// What layers must have in common to share their winners.
pub(super) fn layer_key(shape: &Shape) -> String {
    let Shape { format, record, experts, row_tiles, steps, .. } = shape;
    let gated = if shape.gated { " gated" } else { "" };
    format!(
        "{}{gated} experts={experts} tiles={row_tiles} steps={steps} group_shift={}",
        format.name, record.group_shift
    )
}

/// The M whose winner serves a request, and a number for all else about it.
pub(super) fn call_key(request: Request) -> (u32, u64) {
    // The layer's format says which type its bytes have.
    let x = match request.x {
        Number::F16 => 0,
        Number::Bf16 => 1,
        Number::E4m3 | Number::Int8 => 2,
    };
    let flags = [request.may_quantize, request.byte_output, request.routed];
    let call =
        flags.into_iter().fold((request.method as u64) << 2 | x, |bits, flag| bits << 1 | u64::from(flag));
    // Above all the other bits, so that calls with none of these keep the numbers that files have for them.
    let rare = [request.may_scale_y, request.may_gather, request.may_normalize];
    let rare = rare.into_iter().fold(0, |bits, flag| bits << 1 | u64::from(flag));
    (request.m.next_power_of_two(), call | rare << 32)
}

/// The hash of a kernel's PTX.
pub fn fingerprint(kernel: &str) -> Option<&'static str> {
    FINGERPRINTS.binary_search_by_key(&kernel, |(name, _)| name).ok().map(|index| FINGERPRINTS[index].1)
}

impl Entry {
    pub fn new(task: &Task, winner: Choice) -> Self {
        let (m, call) = call_key(task.request);
        let kernel = fingerprint(winner.product().name).map(str::to_owned);
        Self { layer: layer_key(&task.shape), call, m, choice: winner.to_string(), kernel }
    }

    /// Whether its kernel is still the one that was timed.
    pub(super) fn is_current(&self) -> bool {
        let name = self.choice.split(' ').next().unwrap_or_default();
        self.kernel.is_some() && self.kernel.as_deref() == fingerprint(name)
    }

    /// Whether this choice, of this kernel, is the winner. It does not allocate.
    pub fn is(&self, product: &Product, choice: impl fmt::Display) -> bool {
        self.choice.starts_with(product.name) && prints_as(choice, &self.choice)
    }

    /// The layer in a user's words, with N and K padded to tiles. A key that is not understood stands as it is.
    pub(super) fn layer_in_words(&self) -> String {
        let number = |name: &str| -> Option<u64> {
            self.layer
                .split(' ')
                .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse::<u32>().ok())
                .map(u64::from)
        };
        let words = || {
            let name = self.layer.split(' ').next()?;
            let format = PRODUCTS.iter().map(|product| product.format).find(|format| format.name == name)?;
            let is_gated = self.layer.contains(" gated ");
            let n = (number("tiles")? * u64::from(TILE_ROWS)) >> u32::from(is_gated);
            let k = number("steps")? * u64::from(format.step_k());
            let mut words = format!(
                "{}{} with N = {n}, K = {k}",
                if is_gated { "gated " } else { "" },
                name.to_lowercase()
            );
            if let shift @ 1..31 = number("group_shift")? {
                const { assert!(Record::PER_CHANNEL == 31) };
                words += &format!(", groups of {}", 1u32 << shift);
            }
            if let experts @ 2.. = number("experts")? {
                words += &format!(", {experts} experts");
            }
            Some(words)
        };
        words().unwrap_or_else(|| self.layer.clone())
    }
}

/// `value.to_string() == text`, with no string.
fn prints_as(value: impl fmt::Display, text: &str) -> bool {
    struct Rest<'a>(&'a str);
    impl Write for Rest<'_> {
        fn write_str(&mut self, part: &str) -> fmt::Result {
            self.0 = self.0.strip_prefix(part).ok_or(fmt::Error)?;
            Ok(())
        }
    }
    let mut rest = Rest(text);
    write!(rest, "{value}").is_ok() && rest.0.is_empty()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_whole_text_matches() {
        let verdicts = ["1 23", "1 2", "1 234", "1 24", ""]
            .map(|text| super::prints_as(format_args!("{} {}", 1, 23), text));
        assert_eq!(verdicts, [true, false, false, false, false]);
    }
}
