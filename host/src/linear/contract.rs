//! What a layer accepts. The rules are the same on every device, so what runs on one runs on the others.

use lowbit_formats::DType::{Bf16, E4m3, F16, F32, I8, I32, I64, U32};
use lowbit_formats::limits::check_tokens;
use lowbit_formats::op::RmsNorm;
use lowbit_formats::{ActivationScaling, DType, Groups, Weights};
use lowbit_kernels::catalog::formats::{MXFP4, W4A8};
use lowbit_kernels::layout::{Input, Outputs, Quantizer, Scaling};

use crate::backend::{Call, LookupCall, Operand, Options, Region, RoutingAt, XScaling};
use crate::error::{Error, Result, ensure};
use crate::launch::{
    Launch, Lookup, Routing, ScalesAt, check_address, check_apart, check_in_place, check_outputs_apart,
    check_workspace,
};

const HALVES: &[DType] = &[F16, Bf16];

#[derive(Clone, Debug)]
pub struct Contract {
    pub n: usize,
    pub k: usize,
    /// How many experts a call must route, if any.
    pub experts: Option<usize>,
    format: &'static str,
    gated: bool,
    normed: bool,
    has_act_scale: bool,
    x_types: &'static [DType],
    /// `None` where y has x's type.
    y_types: Option<&'static [DType]>,
    /// Whether it may be f32 besides.
    gives_f32: bool,
    takes_block_scales: bool,
    /// Why long prompts cannot have FP8 x, if there is a reason.
    against_fp8_x: Option<&'static str>,
}

fn against_fp8_x(weights: &Weights) -> Option<&'static str> {
    const STEP: usize = W4A8.step_k() as usize;
    let against_k = (!weights.k().next_multiple_of(STEP).is_multiple_of(2 * STEP))
        .then_some("their K, rounded up to a multiple of 128, is no multiple of 256");
    let integers = match weights {
        Weights::Int(integers) if integers.bits() == 4 => integers,
        _ if weights.format() == MXFP4 => return against_k,
        _ => return Some("only int4 and MXFP4 ones can"),
    };
    match integers.groups() {
        _ if integers.zeros().is_some() => Some("they have floating-point zeros"),
        _ if integers.act_scale().is_some() => Some("they have an act_scale"),
        Groups::Size(size) if !size.is_multiple_of(STEP) => Some("their group size is no multiple of 128"),
        // Only packing finds how many columns these fill.
        Groups::Indexed { .. } => None,
        _ => against_k,
    }
}

impl Contract {
    /// `up` is not empty, and all the matrices match one another, but for their zeros.
    pub fn of(up: &[Weights], gate: Option<&[Weights]>, routed: bool) -> Self {
        let weights = &up[0];
        let (format, [n, k]) = (weights.format(), weights.shape());
        let x_types: &[DType] = match format.x {
            Input::Half | Input::Quantized(Quantizer::AffineInt8) => HALVES,
            Input::Quantized(Quantizer::Int8) => &[F16, Bf16, I8],
            Input::Quantized(Quantizer::E4m3) => &[F16, Bf16, E4m3],
        };
        let y_types: Option<&[DType]> = match format.y {
            Outputs::LikeX | Outputs::LikeXOrF32 => None,
            Outputs::Halves => Some(HALVES),
            Outputs::HalvesOrE4m3 => Some(&[F16, Bf16, E4m3]),
        };
        let takes_block_scales = match format.scaling {
            Scaling::ChannelsOrBlocks => true,
            Scaling::Channels | Scaling::Groups | Scaling::BlockPairs | Scaling::SubBlocks(_) => false,
        };
        Self {
            n,
            k,
            experts: routed.then_some(up.len()),
            format: weights.format_name(),
            gated: gate.is_some(),
            normed: false,
            has_act_scale: matches!(weights, Weights::Int(integers) if integers.act_scale().is_some()),
            x_types,
            y_types,
            gives_f32: format.y.include_f32(),
            takes_block_scales,
            against_fp8_x: up.iter().chain(gate.unwrap_or_default()).find_map(against_fp8_x),
        }
    }

    /// That of the same layer with this norm.
    pub fn with_norm(&self, norm: &RmsNorm) -> Result<Self> {
        norm.check_width(self.k)?;
        Ok(Self { normed: true, ..self.clone() })
    }

    pub fn check_fp8_x(&self) -> Result<()> {
        let refusal = |reason| {
            Error::Invalid(format!("these {} weights cannot opt in to FP8 x, since {reason}", self.format))
        };
        self.against_fp8_x.map(refusal).map_or(Ok(()), Err)
    }

    pub fn check_options(&self, options: &Options) -> Result<()> {
        let (format, epilogue) = (self.format, options.epilogue);
        for (name, value) in
            [("alpha", epilogue.alpha), ("beta", epilogue.beta), ("out_scale", epilogue.out_scale)]
        {
            ensure!(value.is_finite(), "{name} is {value}, but must be finite");
        }
        ensure!(!self.gated || epilogue.beta == 0.0, "a gated layer takes no c, so its beta must be 0");
        if options.block_scaled_output {
            ensure!(
                self.y_types.is_some_and(|types| types.contains(&E4m3)),
                "{format} layers give no e4m3, so their output cannot have block scales"
            );
            ensure!(
                self.gated,
                "only a gated layer's output can have block scales; quantise this one's afterwards"
            );
            ensure!(
                self.experts.is_none(),
                "a stack of experts gives no block scales; a `Moe` runs whole MLPs"
            );
        }
        let Some(scaling) = options.activations else { return Ok(()) };
        ensure!(
            self.x_types.contains(&E4m3),
            "{format} layers do not quantise x to e4m3; leave out the scaling"
        );
        ensure!(
            !(options.batch_invariant && scaling == ActivationScaling::Tensor),
            "one scale for all of x depends on every token, so this layer cannot be batch-invariant; \
             scale x by token, or give it a static scale"
        );
        self.check_block_scales(scaling == ActivationScaling::Block)?;
        XScaling::of(Some(scaling)).map(drop)
    }

    fn check_block_scales(&self, used: bool) -> Result<()> {
        ensure!(
            self.takes_block_scales || !used,
            "{} layers take no block scales for x; scale it by tensor or token",
            self.format
        );
        Ok(())
    }

    /// Checks a launch, and gives the call to make, unless there are no tokens.
    pub fn reduce(
        &self,
        launch: &Launch,
        options: Options,
        workspace_bytes: usize,
        status: u64,
    ) -> Result<Option<Call>> {
        let Launch { m, x, x_scales, y, y_scales, c, workspace, stream, .. } = *launch;
        self.check_types(launch)?;
        if options.block_scaled_output {
            y.check_type("y", &[E4m3], "an output with block scales")?;
            ensure!(
                y_scales.is_some(),
                "this layer's output has block scales, so the call needs room for them"
            );
        } else {
            ensure!(
                y_scales.is_none(),
                "the call has room for y's scales, but the layer is not set to give block scales"
            );
        }
        let beta = options.epilogue.beta;
        ensure!(c.is_some() || beta == 0.0, "beta is {beta}, so the call needs c");
        ensure!(c.is_none() || !self.gated, "a gated layer takes no c");
        let routing = self.routing(launch, status)?;
        if m == 0 {
            return Ok(None);
        }

        if let ScalesAt::Tensor(address) | ScalesAt::Token(address) | ScalesAt::Block(address) = x_scales {
            check_address("x's scales", address, 4)?;
        }
        y_scales.map_or(Ok(()), |address| check_address("y's scales", address, 4))?;
        if let Some(routing) = routing {
            check_address("the routing table", routing.address, 4)?;
        }
        check_workspace(workspace, launch.workspace_bytes, m, workspace_bytes)?;
        let (x, y) = (x.checked("x", [m, self.k])?, y.checked("y", [m, self.n])?);
        let c = c.filter(|_| beta != 0.0).map(|c| c.checked("c", [m, self.n])).transpose()?;
        check_in_place(c, y)?;
        let call = Call { m, x, x_scales, y, y_scales, c, routing, options, workspace, stream };
        self.check_overlaps(&call, workspace_bytes)?;
        Ok(Some(call))
    }

    /// The same for a lookup.
    pub fn reduce_lookup(&self, &Lookup { m, ids, y, stream }: &Lookup) -> Result<Option<LookupCall>> {
        ensure!(
            !self.gated && self.experts.is_none(),
            "a layer that is gated or has experts is no single table of rows"
        );
        ensure!(!self.has_act_scale, "these weights have an act_scale, so their rows are no embeddings");
        y.check_type("y", &[F16, Bf16, F32], "a lookup")?;
        check_tokens(m)?;
        ensure!(ids.is_some() || m <= self.n, "{m} rows are asked for, but the weights have {}", self.n);
        if m == 0 {
            return Ok(None);
        }
        let y = y.checked("y", [m, self.k])?;
        if let Some((address, dtype)) = ids {
            let ids = Operand { address, dtype, stride: m };
            ids.check_type("the tensor of ids", &[I32, U32, I64], "a lookup")?;
            let ids = ids.checked("the tensor of ids", [1, m])?.region([1, m]);
            check_outputs_apart(y.region([m, self.k]), (0, 0), &[("the tensor of ids", Some(ids))])?;
        }
        Ok(Some(LookupCall { m, ids, y, stream }))
    }

    fn check_overlaps(&self, call: &Call, workspace_bytes: usize) -> Result<()> {
        let (x_shape, y_shape) = ([call.m, self.k], [call.m, self.n]);
        let table = call.routing.map(|routing| {
            let entries = self.experts.unwrap_or(0) + usize::from(routing.capacity.is_none());
            Region::dense(routing.address, entries * size_of::<i32>())
        });
        let y = call.y.region(y_shape);
        let inputs = [
            ("x", Some(call.x.region(x_shape))),
            ("x's scales", call.x_scales.region(x_shape)),
            // Each element of y is made from the same one of c, so those two may be one.
            ("a part of c", call.c.filter(|&c| c != call.y).map(|c| c.region(y_shape))),
            ("the routing table", table),
        ];
        if let Some(scales) = call.y_scales.and_then(|address| ScalesAt::Block(address).region(y_shape)) {
            let workspace = (workspace_bytes > 0).then(|| Region::dense(call.workspace, workspace_bytes));
            check_apart("the array of y's scales", scales, &inputs)?;
            check_apart("the array of y's scales", scales, &[("y", Some(y)), ("the workspace", workspace)])?;
        }
        check_outputs_apart(y, (call.workspace, workspace_bytes), &inputs)
    }

    fn check_types(&self, launch: &Launch) -> Result<()> {
        let Launch { x, x_scales, y, c, .. } = launch;
        x.check_type("x", self.x_types, self.format)?;
        if self.normed {
            RmsNorm::check_type(x.dtype)?;
        }
        match self.y_types {
            Some(y_types) => y.check_type("y", y_types, self.format)?,
            None if self.gives_f32 => y.check_type("y", &[x.dtype, F32], self.format)?,
            None => {
                ensure!(
                    y.dtype == x.dtype,
                    "y is {}, but {} gives x's type, {}",
                    y.dtype,
                    self.format,
                    x.dtype
                );
            }
        }
        c.map_or(Ok(()), |c| c.check_type("c", HALVES, "a layer"))?;
        if HALVES.contains(&x.dtype) {
            ensure!(*x_scales == ScalesAt::None, "x is {}, which takes no scales", x.dtype);
        } else {
            ensure!(
                *x_scales != ScalesAt::None || launch.m == 0,
                "x is {}, so the call needs its scales; if it was not scaled, give one scale of 1",
                x.dtype
            );
        }
        self.check_block_scales(matches!(x_scales, ScalesAt::Block(_)))
    }

    fn routing(&self, launch: &Launch, status: u64) -> Result<Option<RoutingAt>> {
        let (Some(experts), Some(routing)) = (self.experts, launch.routing) else {
            ensure!(
                self.experts.is_none(),
                "experts need prefix sums or counts that say where their tokens are"
            );
            ensure!(
                launch.routing.is_none(),
                "this layer has no experts, so it takes no prefix sums or counts"
            );
            return Ok(None);
        };
        Ok(Some(match routing {
            Routing::PrefixSums(address) => RoutingAt { address, capacity: None, status },
            Routing::Counts(address) => {
                let m = launch.m;
                ensure!(
                    m.is_multiple_of(experts),
                    "with counts x is [E, P, K], but {m} rows are not P for each of {experts} experts"
                );
                RoutingAt { address, capacity: Some(m / experts), status }
            }
        }))
    }
}
