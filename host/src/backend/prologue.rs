//! Launches the row kernel that gets x ready for a product: it normalises, gathers, scales and quantises in one launch.

use lowbit_kernels::catalog::Job;
use lowbit_kernels::layout::Quantizer;
use lowbit_kernels::params::{
    COPY_THREADS, FEW_ROWS_COLUMNS, Matrix, NORMED_SHARED_BYTES, Norm, NormedParams, PROLOGUE_SHARED_BYTES,
    PrologueParams, QUANTIZE_COLUMNS, QUANTIZE_THREADS, STAGED_THREADS, ScaleSource, Scales, VECTOR,
};

use super::call::QuantizeCall;
use super::operand::{is_aligned, takes_vectors};
use super::scaling::XScaling;
use crate::error::{Result, ensure};
use crate::gpu::{Gpu, Grid, Queue};

/// The blocks of these kernels that an SM holds at once.
const BLOCKS_PER_SM: u32 = 8;
/// Those of the kernels that normalise, which keep a row in registers. The catalogue bounds them to this.
const NORMED_BLOCKS_PER_SM: u32 = 3;
/// A gather waits on latency, so it divides its rows until each SM has this many blocks.
const GATHER_BLOCKS_PER_SM: u32 = 4;

/// `to[m, j] = quantize(from[m, columns[j]] * factors[j])`, where each of the three parts may be left out.
#[derive(Clone, Copy, Debug)]
pub struct Prologue {
    pub m: u32,
    pub from: Matrix,
    pub to: Matrix,
    /// As in [`PrologueParams`].
    pub columns: u64,
    pub factors: u64,
    /// Its factors take the place of those above. The rest must then be as [`NormedParams`] says.
    pub norm: Option<Norm>,
    pub quantizing: Option<Quantizing>,
}

#[derive(Clone, Copy, Debug)]
pub struct Quantizing {
    pub quantizer: Quantizer,
    pub scaling: XScaling,
    /// As in [`PrologueParams`].
    pub interleaves: bool,
    /// Where the scales go.
    pub scales: Scales,
}

pub fn kernel_for(gpu: &Gpu, job: Job) -> Result<&'static str> {
    job.kernel(gpu.target()).ok_or_else(|| gpu.no_kernel_for("FP8"))
}

/// The row kernel with this quantiser, if any.
pub fn kernel(gpu: &Gpu, quantizer: Option<Quantizer>, normed: bool) -> Result<&'static str> {
    kernel_for(gpu, if normed { Job::NormedPrologue(quantizer) } else { Job::Prologue(quantizer) })
}

/// That one, and any that takes its place for a few rows, or for many.
pub fn kernels(
    gpu: &Gpu,
    quantizer: Option<Quantizer>,
    normed: bool,
) -> Result<impl Iterator<Item = &'static str>> {
    let stand_in = quantizer.map_or(Job::StagedGather, Job::FewRows).kernel(gpu.target()).filter(|_| !normed);
    Ok(stand_in.into_iter().chain([kernel(gpu, quantizer, normed)?]))
}

/// The kernels that have to reset the scale, and then find it, before that, if any.
pub fn scale_kernels(gpu: &Gpu, scaling: XScaling, normed: bool) -> Result<Option<[&'static str; 2]>> {
    match scaling {
        XScaling::Tensor => {
            let find = if normed { Job::NormedTensorScale } else { Job::TensorScale };
            Ok(Some([kernel_for(gpu, Job::TensorScale)?, kernel_for(gpu, find)?]))
        }
        XScaling::Token { .. } | XScaling::Block | XScaling::Fixed { .. } => Ok(None),
    }
}

impl Prologue {
    /// The one that only quantises.
    pub fn of(call: &QuantizeCall) -> Result<Self> {
        let (k, scaling) = (call.k as u32, XScaling::of(call.scaling)?);
        Ok(Self {
            m: call.m as u32,
            from: call.x.matrix(k)?,
            to: call.values.matrix(k)?,
            columns: 0,
            factors: 0,
            norm: None,
            quantizing: Some(Quantizing {
                quantizer: call.quantizer,
                scaling,
                interleaves: false,
                scales: scaling.at(call.scales).scales(k),
            }),
        })
    }

    /// # Safety
    /// The matrices have `m` rows, and they, the tables and the scales are valid until the work ends.
    pub unsafe fn launch(&self, queue: &Queue) -> Result<()> {
        let is_quantized = self.from.number.size_shift() == 0;
        ensure!(
            !is_quantized || self.factors == 0,
            "this layer scales x's columns, so it takes only f16 or bf16"
        );
        let params = self.params();
        if let Some((kernel, stretches)) = self.for_few_rows(queue) {
            let grid = Grid { blocks: self.m * stretches, ..self.grid(stretches, queue.sm_count) };
            // SAFETY: the caller's promise. The rows are as that kernel needs, and each has that many blocks.
            return unsafe {
                queue.launch(kernel, spread(queue, grid), &PrologueParams { stretches, ..params })
            };
        }
        if let Some((kernel, grid)) = self.for_staged_gather(queue) {
            let stretches = grid.blocks / self.m;
            // SAFETY: the caller's promise. The rows are as that kernel needs, and each has that many blocks.
            return unsafe {
                queue.launch(kernel, spread(queue, grid), &PrologueParams { stretches, ..params })
            };
        }
        let grid = spread(queue, self.grid(params.stretches, queue.sm_count));
        let normed = self.norm.is_some();
        let rows = kernel(queue.gpu, self.quantizing.map(|quantizing| quantizing.quantizer), normed)?;
        let scale = self.quantizing.map(|quantizing| scale_kernels(queue.gpu, quantizing.scaling, normed));
        // SAFETY: the caller's promise. Each kernel gets its own kind of parameters, and each grid has whole rows.
        unsafe {
            let launch = |kernel| match self.norm {
                Some(norm) => queue.launch(kernel, grid, &NormedParams { rows: params, norm }),
                None => queue.launch(kernel, grid, &params),
            };
            if let Some([reset, find]) = scale.transpose()?.flatten() {
                queue.launch(
                    reset,
                    Grid { blocks: 1, ..grid },
                    &PrologueParams { m: 0, stretches: 1, ..params },
                )?;
                launch(find)?;
            }
            launch(rows)
        }
    }

    /// The kernel for plain rows that are few, or long and not many, and the blocks of each.
    fn for_few_rows(&self, queue: &Queue) -> Option<(&'static str, u32)> {
        let Self { m, from, to, columns, factors, norm, quantizing } = *self;
        let quantizing = quantizing.filter(|quantizing| {
            matches!(quantizing.scaling, XScaling::Token { .. }) && !quantizing.interleaves
        })?;
        let misalignment =
            ((from.address | from.pitch) % 16) | ((to.address | to.pitch | u64::from(to.columns)) % 8);
        let is_plain = columns | factors | misalignment == 0 && norm.is_none() && from.columns == to.columns;
        let stretches = to.columns.div_ceil(QUANTIZE_COLUMNS);
        let are_few = to.columns <= FEW_ROWS_COLUMNS && m <= stretches.min(2) * queue.sm_count;
        // A ternary product is so short that on one stretch this kernel's larger blocks cost it more than they save.
        let gains = stretches > 1 || quantizing.quantizer != Quantizer::Int8;
        let kernel = Job::FewRows(quantizing.quantizer).kernel(queue.gpu.target());
        kernel.filter(|_| is_plain && are_few && gains).zip(Some(stretches.min(queue.sm_count / m).max(1)))
    }

    /// The kernel that gathers through shared memory, if it takes these rows. Where they are few, each has several blocks.
    fn for_staged_gather(&self, queue: &Queue) -> Option<(&'static str, Grid)> {
        let Self { m, from, to, columns, factors, norm, quantizing } = *self;
        let only_gathers = columns != 0 && factors == 0 && norm.is_none() && quantizing.is_none();
        let has_vectors = from.number.size_shift() == 1
            && takes_vectors(&from, m)
            && is_aligned(&to, m)
            && to.pitch >= 2 * u64::from(to.columns.next_multiple_of(VECTOR));
        let shared_bytes = 2 * (from.columns + VECTOR);
        let gains = 3 * shared_bytes <= queue.gpu.facts().shared_bytes_per_block;
        let kernel =
            Job::StagedGather.kernel(queue.gpu.target()).filter(|_| only_gathers && has_vectors && gains);
        let stretches = (GATHER_BLOCKS_PER_SM * queue.sm_count / m)
            .clamp(1, to.columns.div_ceil(VECTOR * STAGED_THREADS));
        kernel.zip(Some(Grid { blocks: m * stretches, threads: STAGED_THREADS, cluster: 1, shared_bytes }))
    }

    fn grid(&self, stretches: u32, sm_count: u32) -> Grid {
        if self.norm.is_some() {
            let blocks = self.m.min(NORMED_BLOCKS_PER_SM * sm_count);
            return Grid { blocks, threads: QUANTIZE_THREADS, cluster: 1, shared_bytes: NORMED_SHARED_BYTES };
        }
        Grid {
            blocks: self.m.min((BLOCKS_PER_SM * sm_count).div_ceil(stretches)) * stretches,
            threads: if self.quantizing.is_some() { QUANTIZE_THREADS } else { COPY_THREADS },
            cluster: 1,
            shared_bytes: PROLOGUE_SHARED_BYTES,
        }
    }

    fn params(&self) -> PrologueParams {
        let Self { m, from, to, columns, factors, .. } = *self;
        let mut params =
            PrologueParams { from, to, columns, factors, m, cap: f32::INFINITY, ..Default::default() };
        params.stretch_columns = VECTOR * COPY_THREADS;
        if let Some(Quantizing { scaling, scales, interleaves, .. }) = self.quantizing {
            (params.scales, params.interleaves) = (scales, interleaves.into());
            params.stretch_columns = QUANTIZE_COLUMNS;
            match scaling {
                XScaling::Tensor => params.source = ScaleSource::Stored,
                XScaling::Block => params.source = ScaleSource::Block,
                XScaling::Fixed { scale, zero_point } => {
                    params.zero_point = zero_point.into();
                    params.source = ScaleSource::Fixed;
                    params.fixed_scale = scale;
                }
                XScaling::Token { cap } => {
                    params.source = ScaleSource::Token;
                    params.cap = cap;
                    params.stretch_columns = to.columns.next_multiple_of(QUANTIZE_COLUMNS);
                }
            }
        }
        PrologueParams { stretches: to.columns.div_ceil(params.stretch_columns), ..params }
    }
}

/// Runs an activation quantiser by itself.
///
/// # Safety
/// As for `launch::quantize`.
pub unsafe fn quantize(gpu: &Gpu, call: &QuantizeCall) -> Result<()> {
    let prologue = Prologue::of(call)?;
    // SAFETY: the caller's promise.
    unsafe { gpu.queue(call.stream, true, |queue| prologue.launch(queue)) }
}

/// Blocks that start early crowd onto the first SMs to fall idle. Asking for shared memory holds each SM to its share of them.
fn spread(queue: &Queue, grid: Grid) -> Grid {
    let each = grid.blocks.div_ceil(queue.sm_count);
    // A few cannot crowd, and their shared memory would only keep the product from starting beside them.
    let could_crowd = 2 * grid.blocks >= queue.sm_count && (1..BLOCKS_PER_SM).contains(&each);
    if !could_crowd || !queue.gpu.target().dependent_launch {
        return grid;
    }
    let least = queue.gpu.facts().shared_bytes_per_sm / (each + 1);
    Grid { shared_bytes: grid.shared_bytes.max(least), ..grid }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use lowbit_formats::quantize::activations::{to_fp8, to_int8};
    use lowbit_formats::{ActivationScaling, bf16, op};
    use lowbit_kernels::params::{Number, ZERO_COLUMN};

    use super::*;

    const M: usize = 3;
    const K: usize = 4100;
    /// More than one stretch, and not whole blocks of scales.
    const GATHERED: usize = 4168;

    /// No format has both factors and a quantiser, so no layer's test reaches all three together.
    fn gathers_scales_and_quantises_in_one_pass(gpu: &Gpu) -> Result<()> {
        let x = Vec::from_iter((0..M * K).map(|i| bf16::from_f32((i * 37 % 1021) as f32 / 16.0 - 30.0)));
        let columns = Vec::from_iter(
            (0..GATHERED).map(|j| if j % 61 == 7 { ZERO_COLUMN } else { (j * 131 % K) as u32 }),
        );
        let factors = Vec::from_iter((0..GATHERED).map(|j| 0.25 + (j % 13) as f32 / 7.0));
        let element =
            |row: &[bf16], column: u32| row.get(column as usize).map_or(0.0, |value| value.to_f32());
        let gather_row = |row| {
            columns.iter().zip(&factors).map(move |(&j, factor)| bf16::from_f32(element(row, j) * factor))
        };
        let gathered: Vec<bf16> = x.chunks(K).flat_map(gather_row).collect();
        let gathered = op::Matrix::new(&gathered, [M, GATHERED])?;
        let (x, columns, factors) =
            (gpu.upload(&x)?, gpu.upload_immutable(&columns)?, gpu.upload_immutable(&factors)?);

        use ActivationScaling::{Block, Static, Tensor, Token};
        for scaling in [None, Some(Token), Some(Block), Some(Tensor), Some(Static(0.25))] {
            let (quantizer, (codes, scales)): (_, (Vec<u8>, Vec<f32>)) = match scaling {
                Some(scaling) => {
                    (Quantizer::E4m3, to_fp8(gathered, scaling).map(|(q, s)| (bytemuck::cast_vec(q), s))?)
                }
                None => (Quantizer::Int8, {
                    let (q, s) = to_int8(gathered);
                    (bytemuck::cast_vec(q), s)
                }),
            };
            let (our_codes, our_scales) = (gpu.allocate(codes.len())?, gpu.allocate(4 * scales.len())?);
            let scaling = XScaling::of(scaling)?;
            let prologue = Prologue {
                m: M as u32,
                from: Matrix {
                    address: x.address(),
                    pitch: 2 * K as u64,
                    columns: K as u32,
                    number: Number::Bf16,
                },
                to: Matrix {
                    address: our_codes.address(),
                    pitch: GATHERED as u64,
                    columns: GATHERED as u32,
                    number: Number::quantized_by(quantizer),
                },
                columns: columns.address(),
                factors: factors.address(),
                norm: None,
                quantizing: Some(Quantizing {
                    quantizer,
                    scaling,
                    interleaves: false,
                    scales: scaling.at(our_scales.address()).scales(GATHERED as u32),
                }),
            };
            let stream = gpu.stream()?;
            // SAFETY: the memory has these sizes, and outlives the wait.
            unsafe { gpu.queue(stream.raw(), true, |queue| prologue.launch(queue)) }?;
            stream.synchronize()?;
            for (ours, expected) in [(our_codes, &codes[..]), (our_scales, bytemuck::cast_slice(&scales))] {
                let mut bytes = vec![0; expected.len()];
                ours.read(0, &mut bytes)?;
                assert!(bytes == expected, "{quantizer:?} scaled as {scaling:?}");
            }
        }
        Ok(())
    }

    #[test]
    fn on_the_emulator() -> Result<()> {
        gathers_scales_and_quantises_in_one_pass(&Gpu::emulator(lowbit_emulator::Profile::HOPPER))
    }

    #[test]
    #[ignore = "needs a Hopper GPU"]
    fn on_a_gpu() -> Result<()> {
        gathers_scales_and_quantises_in_one_pass(&Gpu::cuda(0)?)
    }
}
