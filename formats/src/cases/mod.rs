//! Seeded test cases for every operation, for `lowbit verify`, the tuner and the test suites.
//!
//! ```
//! use lowbit_formats::cases::{Case, Data, Op, Spec};
//! use lowbit_formats::op::MatrixMut;
//! let case = Case::generate(&Spec::new(Op::Int4, [3, 70, 200], Data::Exact, 1))?;
//! let mut y = vec![lowbit_formats::bf16::NAN; 3 * 70];
//! lowbit_formats::cpu::run(&case.operation(), MatrixMut::new(&mut y, case.output_shape())?)?;
//! assert_eq!(case.expected()?.check(&y)?.difference_norm, 0.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod draw;
mod inputs;
mod moe;
mod moe_spec;
mod op;
mod spec;
mod traffic;
mod weights;

pub use inputs::Tensor;
pub use moe::MoeCase;
pub use moe_spec::{MoeFamily, MoeSpec, Traffic};
pub use op::Op;
pub use spec::{Data, Grouping, Spec};

use self::draw::Draw;
use crate::limits::{MAX_EXPERTS, check_range, check_shape, check_tokens};
use crate::op::{Epilogue, Operation, RmsNorm, Routing, XScales};
use crate::reference::{Expected, Reference};
use crate::{ActivationScaling, DType, Result, Weights};

/// The most elements in a case's x, y or weights. It lives in host memory.
const MAX_ELEMENTS: u64 = 1 << 32;
/// A case with no more outputs than this can be all zero by chance; it is then drawn again.
const FEW_OUTPUTS: usize = 64;
const MAX_DRAWS: usize = 64;

/// The operands of one call.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Case {
    /// What it was made from.
    pub spec: Spec,
    /// One matrix, or one for each expert.
    pub weights: Vec<Weights>,
    /// The gate of each.
    pub gate: Option<Vec<Weights>>,
    /// `[M, K]`, or `[E * M, K]` with counts.
    pub x: Tensor,
    /// Empty for a 16-bit x.
    pub x_scales: Vec<f32>,
    /// Prefix sums or counts; empty without experts.
    pub routing: Vec<i32>,
    /// In the output's shape and type, but bf16 for an e4m3 or f32 output.
    pub c: Option<Tensor>,
    /// Alpha, beta and the activation.
    pub epilogue: Epilogue,
    /// The norm of x.
    pub norm: Option<RmsNorm>,
}

impl Case {
    /// Makes the case. The same spec gives the same case.
    pub fn generate(spec: &Spec) -> Result<Self> {
        let spec = Spec { grouping: spec.scaling_and_grouping().1, ..*spec };
        let mut draw = Draw::new(spec.data, !spec.seed);
        let mut case = Self::draw(spec, &mut draw)?;
        for _ in 1..MAX_DRAWS {
            if spec.shape[0] * spec.shape[1] > FEW_OUTPUTS || !case.expected()?.is_all_zero() {
                break;
            }
            case = Self::draw(spec, &mut draw)?;
        }
        Ok(case)
    }

    fn draw(spec: Spec, draw: &mut Draw) -> Result<Self> {
        let [tokens, n, k] = spec.shape;
        let (experts, m) = match spec.grouping {
            None => (1, tokens),
            Some(Grouping::PrefixSums(experts)) => (experts, tokens),
            Some(Grouping::Counts(experts)) => (experts, tokens.saturating_mul(experts)),
        };
        check_range("the number of experts", experts as u64, 1, MAX_EXPERTS as u64)?;
        check_tokens(m)?;
        check_shape(n, k)?;
        let largest = (m * n.max(k)).max(experts * n * k);
        check_range(
            "the number of elements in a test case's largest tensor",
            largest as u64,
            0,
            MAX_ELEMENTS,
        )?;

        let maker = weights::Maker::new(&spec, draw)?;
        let mut stack = || (0..experts).map(|_| maker.matrix(draw)).collect::<Result<Vec<_>>>();
        let (weights, gate) = (stack()?, spec.gated.then(&mut stack).transpose()?);
        let (x, x_scales) = inputs::x(&spec, m, draw)?;
        let routing = spec.grouping.map_or_else(Vec::new, |grouping| inputs::routing(grouping, tokens, draw));
        let c_type = if spec.y == DType::F16 { spec.y } else { DType::Bf16 };
        let c = spec
            .c
            .then(|| Tensor::new(c_type, [m, n], &inputs::values([m, n], draw, |_, _, _| ())?))
            .transpose()?;
        let mut factor = |wanted: bool, otherwise: f32| if wanted { draw.factor() } else { otherwise };
        let epilogue = Epilogue {
            alpha: factor(spec.alpha, 1.0),
            beta: factor(spec.c, 0.0),
            out_scale: factor(spec.out_scale, 1.0),
            activation: spec.activation,
        };
        let norm = spec.norm.then(|| inputs::norm(k, draw)).transpose()?;
        let case = Self { spec, weights, gate, x, x_scales, routing, c, epilogue, norm };
        case.operation().validate(spec.y)?;
        case.norm.as_ref().map_or(Ok(()), |norm| norm.validate(case.x.as_matrix()))?;
        Ok(case)
    }

    /// The call, without any [`Case::norm`].
    pub fn operation(&self) -> Operation<'_> {
        let x_scales = match self.spec.scaling_and_grouping().0 {
            _ if self.x_scales.is_empty() => XScales::None,
            ActivationScaling::Tensor | ActivationScaling::Static(_) => XScales::Tensor(self.x_scales[0]),
            ActivationScaling::Token | ActivationScaling::CappedToken(_) => XScales::Token(&self.x_scales),
            ActivationScaling::Block => XScales::Block(&self.x_scales),
        };
        let routing = self.spec.grouping.map(|grouping| match grouping {
            Grouping::PrefixSums(_) => Routing::PrefixSums(&self.routing),
            Grouping::Counts(_) => Routing::Counts { counts: &self.routing, capacity: self.spec.shape[0] },
        });
        Operation {
            weights: &self.weights,
            gate: self.gate.as_deref(),
            x: self.x.as_matrix(),
            x_scales,
            routing,
            c: self.c.as_ref().map(Tensor::as_matrix),
            epilogue: self.epilogue,
            accumulation: self.spec.accumulation,
        }
    }

    /// The rows and columns of y.
    pub fn output_shape(&self) -> [usize; 2] {
        [self.x.as_matrix().shape()[0], self.spec.shape[1]]
    }

    /// The whole expected output, which allows no error where the case is exact.
    pub fn expected(&self) -> Result<Expected> {
        self.expected_sample(usize::MAX, usize::MAX)
    }

    /// As [`Case::expected`], for at most this many tokens of each expert, and channels.
    pub fn expected_sample(&self, tokens: usize, channels: usize) -> Result<Expected> {
        let operation = self.operation();
        let reference = Reference::new(&operation, self.spec.y)
            .exact(self.spec.data == Data::Exact)
            .sample(tokens, channels);
        self.norm.as_ref().map_or(reference, |norm| reference.rms_norm(norm)).run()
    }
}
