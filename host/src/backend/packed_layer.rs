//! A layer of any tiled back end: a prologue if x needs one, and then a product.

use std::collections::BTreeSet;
use std::sync::Arc;

use lowbit_formats::op::{Accumulation, Activation, RmsNorm};
use lowbit_formats::{ActivationScaling, DType, Weights, pack};
use lowbit_kernels::catalog::{Job, Method, Skeleton};
use lowbit_kernels::layout::{Input, Quantizer, STEP_X_BYTES, Scaling};
use lowbit_kernels::params::{
    self, Matrix, Norm, Number, Output, Problem, Routing, SCALE_BLOCK, SCALE_STEPS, Scales, VECTOR,
};

use super::call::{Call, LookupCall, Options, WORKSPACE_ALIGNMENT};
use super::choice::Choice;
use super::engine::Engine;
use super::interface::{PackedOperands, Tiled};
use super::norm::DeviceNorm;
use super::operand::{Operand, ScalesAt, is_aligned, takes_vectors};
use super::planner::Planner;
use super::planners::Planners;
use super::prologue::{self, Prologue, Quantizing};
use super::scaling::XScaling;
use super::task::{Request, Task, token_counts_up_to};
use super::weights::DeviceWeights;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, Queue};

pub struct PackedLayer<B: Tiled> {
    weights: Arc<DeviceWeights>,
    norm: Option<DeviceNorm>,
    planners: Arc<Planners<B>>,
    planner: Arc<Planner<B>>,
    routed: bool,
}

/// What a request depends on, besides M and the layer's settings.
#[derive(Clone, Copy)]
struct CallForm {
    /// x as the caller gives it.
    x: Number,
    /// Whether x has block scales, or will get them.
    block_scales: bool,
    /// Whether x's rows start and end where wide copies can.
    aligned: bool,
    byte_output: bool,
    /// The same as `aligned`, of a y that has block scales.
    aligned_y: bool,
}

/// Where the parts of a workspace start. A copy of x, as the product takes it, and its scales come first.
struct Workspace {
    backend: u64,
    /// y in bf16, if it has block scales.
    staged_y: u64,
    end: u64,
}

impl<B: Tiled> PackedLayer<B> {
    pub fn new(
        planners: &Arc<Planners<B>>,
        up: &[Weights],
        gate: Option<&[Weights]>,
        routed: bool,
    ) -> Result<Self> {
        let gpu = planners.gpu();
        Self::check_takes(gpu, &up[0])?;
        Self::over(planners, Arc::new(DeviceWeights::new(gpu, up, gate)?), routed)
    }

    /// From weights that are on the card, and that the back end takes.
    fn over(planners: &Arc<Planners<B>>, weights: Arc<DeviceWeights>, routed: bool) -> Result<Self> {
        Ok(Self {
            planners: Arc::clone(planners),
            planner: planners.get(weights.shape)?,
            weights,
            norm: None,
            routed,
        })
    }

    /// Refuses weights for which the card has no kernel.
    pub fn check_takes(gpu: &Gpu, weights: &Weights) -> Result<()> {
        let name = weights.format_name();
        let format = pack::format_of(weights).map_err(|refusal| Error::Unsupported(refusal.to_string()))?;
        if B::takes(format) { Ok(()) } else { Err(gpu.no_kernel_for(name)) }
    }

    fn gpu(&self) -> &Gpu {
        self.planners.gpu()
    }

    /// The bytes of a row of x's copy in the workspace.
    fn copy_pitch(&self) -> u64 {
        (self.weights.packed_k * self.weights.shape.format.x.bytes()).next_multiple_of(STEP_X_BYTES).into()
    }

    /// With the padding that lets TMA read them.
    fn block_scales_in_a_row(&self) -> u32 {
        self.weights.packed_k.div_ceil(SCALE_BLOCK).next_multiple_of(SCALE_STEPS)
    }

    /// The elements from one row of the staged y to the next.
    fn staged_stride(&self) -> u32 {
        self.weights.n.next_multiple_of(VECTOR)
    }

    fn workspace(&self, m: u32, options: &Options) -> Workspace {
        let scales = match self.weights.shape.format.x {
            Input::Half => 0,
            Input::Quantized(_) if options.activations == Some(ActivationScaling::Block) => {
                self.block_scales_in_a_row()
            }
            Input::Quantized(_) => 1,
        };
        let mut end = u64::from(m) * (self.copy_pitch() + 4 * u64::from(scales));
        let mut add = |bytes: u64| {
            let start = if bytes == 0 { end } else { end.next_multiple_of(WORKSPACE_ALIGNMENT) };
            end = start + bytes;
            start
        };
        let backend = add(if self.routed { 0 } else { self.planner.workspace_bytes(m) });
        let staged_rows = if options.block_scaled_output { u64::from(m) } else { 0 };
        let staged_y = add(2 * staged_rows * u64::from(self.staged_stride()));
        Workspace { backend, staged_y, end }
    }

    /// What has to quantise x of this type before the tensor cores can take it.
    fn quantizer_for(&self, x: Number) -> Option<Quantizer> {
        match x {
            Number::F16 | Number::Bf16 => self.weights.shape.format.x.quantizer(),
            Number::E4m3 | Number::Int8 => None,
        }
    }

    fn x_scaling(&self, options: &Options) -> Result<XScaling> {
        self.weights.int8_x.map_or_else(|| XScaling::of(options.activations), XScaling::of_int8)
    }

    fn request(&self, m: u32, form: CallForm, options: &Options) -> Result<Request> {
        // Promotion costs `mma` next to nothing, so it has no fast kernels.
        let fast = options.accumulation == Accumulation::Fast && B::SKELETON == Skeleton::Hopper;
        let request = Request {
            m,
            x: match self.weights.shape.format.x {
                Input::Half => form.x,
                Input::Quantized(quantizer) => Number::quantized_by(quantizer),
            },
            method: self.weights.shape.method(form.x, form.block_scales, fast),
            needs_quantizing: self.quantizer_for(form.x).is_some(),
            may_quantize: false,
            may_normalize: false,
            may_gather: false,
            may_scale_y: options.block_scaled_output && form.aligned_y,
            byte_output: form.byte_output && !options.block_scaled_output,
            routed: self.routed,
            batch_invariant: options.batch_invariant,
        };
        let may_quantize = request.needs_quantizing
            // A product adds up a norm's squares in another order than the prologue does.
            && !(options.batch_invariant && self.norm.is_some())
            && form.aligned
            && self.weights.takes_x_as_it_is()
            && self.x_scaling(options)? == XScaling::BY_TOKEN
            && B::can_quantize(&self.planner.task(request));
        let request = Request { may_quantize, ..request };
        let (task, has_order) = (self.planner.task(request), self.weights.columns.bytes() != 0);
        let can_read = form.aligned && (!has_order || B::can_gather(&task));
        let may_normalize = self.norm.is_some() && can_read && B::can_normalize(&task);
        // A product does all of a prologue's work or none. It applies an `act_scale` only among a norm's factors.
        let needs_no_factors = self.norm.is_none() && self.weights.factors.bytes() == 0;
        let may_gather = has_order && can_read && (may_normalize || needs_no_factors);
        Ok(Request { may_normalize, may_gather, ..request })
    }

    fn request_of(&self, call: &Call) -> Result<Request> {
        let (x, m) = (call.x.matrix(self.weights.k)?, call.m as u32);
        let y = call.y.reals(self.weights.n)?.matrix;
        let form = CallForm {
            x: x.number,
            block_scales: match self.quantizer_for(x.number) {
                Some(_) => call.options.activations == Some(ActivationScaling::Block),
                None => matches!(call.x_scales, ScalesAt::Block(_)),
            },
            aligned: takes_vectors(&x, m),
            byte_output: call.y.dtype.size() == 1,
            aligned_y: takes_vectors(&y, m),
        };
        self.request(m, form, &call.options)
    }

    /// Every form that a valid call can have.
    fn every_form(&self) -> Vec<CallForm> {
        let format = self.weights.shape.format;
        let either = |possible: bool| [false, true].into_iter().filter(move |&yes| possible || !yes);
        let mut forms = Vec::new();
        let types =
            [Number::F16, Number::Bf16].into_iter().chain(format.x.quantizer().map(Number::quantized_by));
        for (x, aligned) in types.flat_map(|x| [(x, false), (x, true)]) {
            for block_scales in either(format.scaling == Scaling::ChannelsOrBlocks) {
                let outputs = either(format.y.include_e4m3());
                // A y with block scales has bytes in any case, and then only its alignment matters.
                forms.extend(outputs.map(|yes| CallForm {
                    x,
                    block_scales,
                    aligned,
                    byte_output: yes,
                    aligned_y: yes,
                }));
            }
        }
        forms
    }

    /// x and its scales as the product takes them: in place, or else in the workspace.
    ///
    /// # Safety
    /// As for [`Engine::launch`].
    unsafe fn ready_x(&self, queue: &Queue, call: &Call) -> Result<(Matrix, Scales)> {
        let (weights, m) = (&self.weights, call.m as u32);
        let from = call.x.matrix(weights.k)?;
        let mut scales = call.x_scales.scales(weights.k);
        let quantizer = self.quantizer_for(from.number);
        let norm = self.norm.as_ref().map(DeviceNorm::params);
        if quantizer.is_none() && norm.is_none() && weights.takes_x_as_it_is() && is_aligned(&from, m) {
            return Ok((from, scales));
        }

        let mut to =
            Matrix { address: call.workspace, pitch: self.copy_pitch(), columns: weights.packed_k, ..from };
        let mut quantizing = None;
        if let Some(quantizer) = quantizer {
            let scaling = self.x_scaling(&call.options)?;
            to.number = Number::quantized_by(quantizer);
            scales = scaling.at(call.workspace + u64::from(m) * to.pitch).scales(weights.packed_k);
            if scaling == XScaling::Block {
                scales.token_pitch = 4 * u64::from(self.block_scales_in_a_row());
            }
            quantizing = Some(Quantizing { quantizer, scaling, interleaves: weights.interleaves, scales });
        }
        let (columns, factors) = (weights.columns.address(), weights.factors.address());
        // SAFETY: the caller's promise, and the workspace has room for the copy and its scales.
        unsafe { Prologue { m, from, to, columns, factors, norm, quantizing }.launch(queue) }?;
        Ok((to, scales))
    }

    /// `norm` is what the product itself has to apply.
    fn problem(&self, call: &Call, method: Method, x: Matrix, scales: Scales, norm: Norm) -> Result<Problem> {
        let (weights, epilogue) = (&self.weights, call.options.epilogue);
        // The block-scaled kernels apply any scales of x in their inner loop.
        let in_loop = method.has_block_scales() && scales.address != 0;
        let ones = Scales { address: weights.ones.address(), ..Scales::default() };
        let y = call.y.reals(weights.n)?;
        Ok(Problem {
            packed: weights.packed(),
            x,
            block_scales: if in_loop { scales } else { ones },
            m: call.m as u32,
            output: Output {
                y: y.matrix,
                y_is_f32: y.is_f32,
                c: call.c.map(|c| c.matrix(weights.n)).transpose()?.unwrap_or_default(),
                token_scales: if in_loop { Scales::default() } else { scales },
                alpha: epilogue.alpha * self.norm.as_ref().map_or(1.0, |norm| norm.gain),
                beta: epilogue.beta,
                out_scale: epilogue.out_scale,
                activation: activation(epilogue.activation)?,
                gated: weights.shape.gated.into(),
            },
            norm,
        })
    }

    fn routing(&self, call: &Call) -> Routing {
        let experts = self.weights.shape.experts;
        call.routing.map_or(Routing { experts, ..Routing::default() }, |routing| Routing {
            table: routing.address,
            status: routing.status,
            experts,
            capacity: routing.capacity.unwrap_or(0) as u32,
        })
    }
}

impl<B: Tiled<Choice: Into<Choice>>> Engine for PackedLayer<B> {
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Self {
            weights: Arc::clone(&self.weights),
            norm: Some(DeviceNorm::new(self.gpu(), &self.weights, norm)?),
            planners: Arc::clone(&self.planners),
            planner: Arc::clone(&self.planner),
            routed: self.routed,
        }))
    }

    fn with_fp8_x(&self) -> Result<Box<dyn Engine>> {
        self.gpu().require_hopper("FP8 x for long prompts")?;
        Ok(Box::new(Self::over(&self.planners, Arc::new(self.weights.for_fp8_x(self.gpu())?), self.routed)?))
    }

    fn device_bytes(&self) -> usize {
        self.weights.bytes() + self.norm.as_ref().map_or(0, DeviceNorm::bytes)
    }

    fn workspace_bytes(&self, max_m: usize, options: &Options) -> usize {
        self.workspace(max_m as u32, options).end as usize
    }

    fn prepare(&self, max_m: usize, options: &Options) -> Result<()> {
        let (quantizer, normed) = (self.weights.shape.format.x.quantizer(), self.norm.is_some());
        let mut kernels = BTreeSet::from_iter(prologue::kernels(self.gpu(), quantizer, normed)?);
        if quantizer.is_some() {
            let scaling = self.x_scaling(options)?;
            kernels.extend(prologue::scale_kernels(self.gpu(), scaling, normed)?.into_iter().flatten());
        }
        if options.block_scaled_output {
            kernels.insert(prologue::kernel(self.gpu(), Some(Quantizer::E4m3), false)?);
        }
        kernels.insert(prologue::kernel_for(self.gpu(), Job::Lookup)?);
        if !normed {
            // For x that is quantised already, but misaligned.
            kernels.insert(prologue::kernel(self.gpu(), None, false)?);
        }
        kernels.extend(
            options
                .choice
                .map(Choice::product)
                .filter(|product| self.planner.machine().runs(product))
                .map(|product| product.name),
        );
        for form in self.every_form() {
            for m in token_counts_up_to(max_m as u32) {
                let choice = self.planner.foresee(self.request(m, form, options)?);
                kernels.extend(choice.map(|choice| B::product(choice).name));
            }
        }
        self.gpu().load(&Vec::from_iter(kernels))
    }

    fn describe(&self, m: usize, options: &Options) -> Result<String> {
        let form = CallForm {
            x: Number::Bf16,
            block_scales: options.activations == Some(ActivationScaling::Block),
            aligned: self.weights.k.is_multiple_of(VECTOR),
            byte_output: false,
            aligned_y: self.weights.n.is_multiple_of(2 * VECTOR),
        };
        let request = self.request(m as u32, form, options)?;
        let (choice, plan) = self.planner.plan(request, self.gpu().facts().sm_count, options.choice)?;
        let grid = B::grid(&plan);
        let norm = match (&self.norm, B::readies_x(choice)) {
            (None, _) => "",
            (Some(_), true) => ", with the norm inside",
            (Some(_), false) => ", with the norm in a prologue",
        };
        Ok(format!("{choice}: {} blocks of {} threads{norm}", grid.blocks, grid.threads))
    }

    fn choices(&self, call: &Call) -> Result<Option<(Task, Vec<Choice>)>> {
        let task = self.planner.task(self.request_of(call)?);
        Ok(Some((task, self.planner.ranked(&task).into_iter().map(Into::into).collect())))
    }

    unsafe fn look_up(&self, call: &LookupCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { super::lookup::launch(self.gpu(), &self.weights, call) }
    }

    unsafe fn launch(&self, call: &Call) -> Result<()> {
        let request = self.request_of(call)?;
        let work = |queue: &Queue| {
            let (choice, plan) = self.planner.plan(request, queue.sm_count, call.options.choice)?;
            let workspace = self.workspace(request.m, &call.options);
            let staged_y = Operand {
                address: call.workspace + workspace.staged_y,
                dtype: DType::Bf16,
                stride: self.staged_stride() as usize,
            };
            let staged = call.staged(self.weights.n as usize, staged_y).filter(|_| !B::scales_y(choice));
            let call = staged.as_ref().map_or(call, |(call, _)| call);
            let problem = if B::readies_x(choice) {
                let norm = self.norm.as_ref().map(DeviceNorm::params).unwrap_or_default();
                self.problem(call, request.method, call.x.matrix(self.weights.k)?, Scales::default(), norm)?
            } else {
                // SAFETY: the caller's promise.
                let (x, scales) = unsafe { self.ready_x(queue, call) }?;
                self.problem(call, request.method, x, scales, Norm::default())?
            };
            let gathers = request.may_gather && B::readies_x(choice);
            let operands = PackedOperands {
                queue,
                problem,
                routing: self.routing(call),
                gather: gathers.then(|| (self.weights.columns.address(), self.weights.packed_k)),
                workspace: call.workspace + workspace.backend,
                y_scales: call.y_scales.map_or(ScalesAt::None, ScalesAt::Block).scales(self.weights.n),
                has_unit_channels: self.weights.has_unit_channels,
            };
            // SAFETY: the caller's promise, the plan is this call's, and the workspace has room for the staged y.
            unsafe {
                B::FITTED.launch(&plan, operands)?;
                staged.map_or(Ok(()), |(_, quantize)| Prologue::of(&quantize)?.launch(queue))
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.gpu().queue(call.stream, call.options.dependent, work) }
    }
}

/// As a kernel takes it.
pub fn activation(activation: Activation) -> Result<params::Activation> {
    Ok(match activation {
        Activation::Identity => params::Activation::Identity,
        Activation::Relu => params::Activation::Relu,
        Activation::Gelu => params::Activation::Gelu,
        Activation::Silu => params::Activation::Silu,
        Activation::ReluSquared => params::Activation::ReluSquared,
        other => return Err(Error::Unsupported(format!("no GPU kernel applies {other:?}"))),
    })
}
