//! The options that several commands take.

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lowbit::{Device, Error, MoeWeights, Scheme};
use lowbit_formats::cases::Op;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    /// The GPU if there is one
    #[default]
    Auto,
    /// GPU 0; it never falls back
    Cuda,
    /// The GPU kernels' own source, run on the CPU
    Emulator,
    /// The threaded CPU back end
    Cpu,
}

impl DeviceChoice {
    /// With no GPU, `auto` is the CPU.
    pub fn open(self) -> lowbit::Result<Device> {
        self.open_or(|| Ok(Device::cpu()))
    }

    pub fn open_or(self, without_gpu: fn() -> lowbit::Result<Device>) -> lowbit::Result<Device> {
        match self {
            Self::Auto => match Device::cuda(0) {
                Err(Error::NoGpu(_)) => without_gpu(),
                other => other,
            },
            Self::Cuda => Device::cuda(0),
            Self::Emulator => Device::emulator(),
            Self::Cpu => Ok(Device::cpu()),
        }
    }
}

/// Parses a scheme, and lists them all in the help.
pub fn scheme_parser() -> impl TypedValueParser<Value = Scheme> {
    PossibleValuesParser::new(Scheme::ALL.iter().map(|scheme| scheme.name()))
        .try_map(|name| name.parse::<Scheme>())
}

/// Parses an operation, and lists them all in the help.
pub fn op_parser() -> impl TypedValueParser<Value = Op> {
    PossibleValuesParser::new(Op::ALL.iter().map(|op| op.name())).try_map(|name| name.parse::<Op>())
}

/// How many tokens and channels of an `[M, N, K]` product the reference can check in about a second.
pub fn reference_sample([m, n, k]: [usize; 3]) -> [usize; 2] {
    const PRODUCTS: usize = 1 << 26;
    let elements = PRODUCTS / k.max(1);
    // A square is cheapest, since each token and each channel is first converted to f64.
    let tokens = m.min(elements.isqrt().max(elements / n.max(1))).max(1);
    [tokens, elements / tokens]
}

/// As [`reference_sample`], for an expert block. Leaving out channels would save little, since down needs all of gate and up.
pub fn block_reference_tokens(block: &MoeWeights, top_k: usize) -> usize {
    const PRODUCTS: usize = 1 << 28;
    // Even the largest block is checked on more than the first and the last token.
    const FEWEST: usize = 4;
    let width = top_k * block.width() + block.shared_expert().map_or(0, |shared| shared.expert().width());
    (PRODUCTS / (3 * width * block.hidden_size())).max(FEWEST)
}

#[cfg(test)]
mod tests {
    use super::reference_sample;

    #[test]
    fn small_products_are_checked_whole_and_large_ones_on_both_axes() {
        let [tokens, channels] = reference_sample([64, 576, 1536]);
        assert!(tokens >= 64 && channels >= 576);
        assert_eq!(reference_sample([8192, 8192, 4096]), [128, 128]);
    }
}
