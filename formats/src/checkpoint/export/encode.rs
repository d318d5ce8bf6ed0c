//! The tensors that store one quantised layer.

use std::borrow::Cow;

use half::{bf16, f16};
use safetensors::Dtype;

use super::ExportOptions;
use crate::buffer::{try_collect, try_concat, try_zeroed};
use crate::checkpoint::writer::Slot;
use crate::quantize::{self, Scheme};
use crate::{
    FP8_BLOCK, Fp8Scales, Groups, IntWeights, MXFP4_BLOCK, NVFP4_BLOCK, PlainWeights, Result, SparseWeights,
    TernaryWeights, Weights,
};

/// The group sizes to fall back on, which are the kernels' own.
const GROUP_SIZES: [usize; 3] = [128, 64, 32];

/// How one layer is quantised and stored.
pub(super) struct Recipe {
    scheme: Scheme,
    /// `None` is per channel.
    pub group_size: Option<usize>,
    pub zero_points: bool,
    /// W8A8 is stored in words, as int8 is. `transformers` merges no other integer experts.
    pub packs_w8a8: bool,
    pub shape: [usize; 2],
    scale_type: Dtype,
}

/// The group size that the caller or the scheme asks for.
pub(super) fn asked_group_size(scheme: Scheme, given: Option<usize>) -> Option<usize> {
    given.or(match scheme {
        Scheme::Int4 => Some(GROUP_SIZES[0]),
        Scheme::Mxfp4 => Some(MXFP4_BLOCK),
        Scheme::Nvfp4 => Some(NVFP4_BLOCK),
        Scheme::Int8 | Scheme::Ternary | Scheme::Fp8 | Scheme::SparseFp8 | Scheme::W8a8 => None,
    })
}

/// The group size nearest to what was asked that suits all of these shapes. `None` is per channel.
///
/// compressed-tensors infers a group's size from the shapes, so it misreads a short last group or block.
pub(super) fn dividing_group_size(
    scheme: Scheme,
    given: Option<usize>,
    shapes: &[[usize; 2]],
) -> Option<usize> {
    let asked = asked_group_size(scheme, given)?;
    match scheme {
        Scheme::Int4 | Scheme::Int8 => {
            let smaller = GROUP_SIZES.into_iter().filter(|&size| size < asked);
            [asked]
                .into_iter()
                .chain(smaller)
                .find(|&size| shapes.iter().all(|[_, k]| k.is_multiple_of(size)))
        }
        Scheme::Fp8 => shapes.as_flattened().iter().all(|size| size.is_multiple_of(asked)).then_some(asked),
        Scheme::Mxfp4 | Scheme::Nvfp4 => Some(asked),
        Scheme::Ternary | Scheme::SparseFp8 | Scheme::W8a8 => None,
    }
}

impl Recipe {
    /// The recipe nearest to what was asked, or why the format cannot hold this layer.
    pub fn choose(
        scheme: Scheme,
        options: &ExportOptions,
        shape @ [n, k]: [usize; 2],
        scale_type: Dtype,
    ) -> Result<Self, &'static str> {
        if scheme == Scheme::Ternary && !n.is_multiple_of(4) {
            return Err("the format needs N to be a multiple of 4");
        }
        if scheme == Scheme::SparseFp8 && !k.is_multiple_of(4) {
            return Err("the format needs K to be a multiple of 4");
        }
        if scheme == Scheme::Mxfp4 && !k.is_multiple_of(MXFP4_BLOCK) {
            return Err("the format needs K to be a multiple of 32");
        }
        if scheme == Scheme::Nvfp4 && !k.is_multiple_of(NVFP4_BLOCK) {
            return Err("the format needs K to be a multiple of 16");
        }
        let group_size = dividing_group_size(scheme, options.group_size, &[shape]);
        Ok(Self {
            scheme,
            group_size,
            zero_points: scheme == Scheme::Int4 && !options.symmetric,
            packs_w8a8: false,
            shape,
            scale_type,
        })
    }

    /// The scales have the type of the source's matrix.
    pub fn source_bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * self.scale_type.bitsize() / 8
    }

    pub fn quantize(&self, plain: &PlainWeights) -> Result<Weights> {
        if self.scheme != Scheme::Int4 {
            return quantize::quantize(plain, self.scheme, self.group_size);
        }
        let int4 = if self.zero_points { quantize::int4 } else { quantize::int4_symmetric };
        int4(plain, self.group_size.map_or(Groups::PerChannel, Groups::Size)).map(Weights::from)
    }

    /// The layer's tensors, in the order of [`Self::encode`].
    pub fn slots(&self, layer: &str) -> Vec<Slot> {
        let [n, k] = self.shape;
        let slot = |part, dtype, shape: &[usize]| Slot {
            name: format!("{layer}.{part}"),
            dtype,
            shape: shape.to_vec(),
        };
        let groups = self.group_size.map_or(1, |size| k / size);
        let scales = |rows| slot("weight_scale", self.scale_type, &[rows, groups]);
        let packed = |per_word| {
            let words = slot("weight_packed", Dtype::I32, &[n, k.div_ceil(per_word)]);
            vec![words, scales(n), slot("weight_shape", Dtype::I64, &[2])]
        };
        match self.scheme {
            Scheme::Int4 => {
                let points = slot("weight_zero_point", Dtype::I32, &[n.div_ceil(8), groups]);
                packed(8).into_iter().chain(self.zero_points.then_some(points)).collect()
            }
            Scheme::Int8 => packed(4),
            Scheme::Fp8 => {
                vec![slot("weight", Dtype::F8_E4M3, &[n, k]), scales(n / self.group_size.unwrap_or(1))]
            }
            Scheme::W8a8 if self.packs_w8a8 => packed(4),
            Scheme::W8a8 => vec![slot("weight", Dtype::I8, &[n, k]), scales(n)],
            Scheme::Mxfp4 => {
                vec![
                    slot("weight_packed", Dtype::U8, &[n, k / 2]),
                    slot("weight_scale", Dtype::U8, &[n, groups]),
                ]
            }
            Scheme::Nvfp4 => vec![
                slot("weight_packed", Dtype::U8, &[n, k / 2]),
                slot("weight_scale", Dtype::F8_E4M3, &[n, groups]),
                slot("weight_global_scale", Dtype::F32, &[1]),
            ],
            Scheme::Ternary => {
                vec![slot("weight", Dtype::U8, &[n / 4, k]), slot("weight_scale", Dtype::F32, &[1])]
            }
            Scheme::SparseFp8 => vec![
                slot("compressed", Dtype::F8_E4M3, &[n, k / 2]),
                scales(n),
                slot("shape", Dtype::I64, &[2, 1]),
                slot("bitmask", Dtype::U8, &[n, k.div_ceil(8)]),
            ],
        }
    }

    /// The bytes of each of [`Self::slots`].
    pub fn encode<'a>(&self, weights: &'a Weights) -> Result<Vec<Cow<'a, [u8]>>> {
        let shape = Cow::from(self.shape.map(|size| (size as i64).to_le_bytes()).concat());
        // The quantisers choose scales that the source's type holds exactly.
        let stored = |scales: &[f32]| floats(self.scale_type, scales).map(Cow::from);
        Ok(match weights {
            Weights::Int(int) => {
                let mut tensors = vec![word_rows(int)?, stored(int.scales())?, shape];
                if self.zero_points {
                    tensors.push(zero_point_words(int)?.into());
                }
                tensors
            }
            Weights::Fp8(fp8) => {
                let scales = match fp8.scales() {
                    Fp8Scales::Tensor(scale) => stored(&[*scale]),
                    Fp8Scales::Channel(scales) => stored(scales),
                    Fp8Scales::Block(scales) => {
                        stored(&try_concat(scales.chunks(self.shape[1] / FP8_BLOCK).step_by(FP8_BLOCK))?)
                    }
                };
                vec![bytemuck::cast_slice(fp8.values()).into(), scales?]
            }
            // `bitlinear` divides, and adds the bias afterwards, so the bias can be copied as it is.
            Weights::Ternary(ternary) => {
                vec![bitnet_bytes(ternary)?.into(), ternary.scales()[0].recip().to_le_bytes().to_vec().into()]
            }
            Weights::Sparse(sparse) => {
                let kept = bytemuck::cast_slice(&sparse.values).into();
                vec![kept, stored(sparse.scales())?, shape, bitmask(sparse)?.into()]
            }
            Weights::Fp4(fp4) => {
                let (blocks, channels) = fp4.tables();
                // The quantiser gives every row one power of two, and the file's scale divides.
                let global = channels.first().map(|scale| scale.recip().to_le_bytes().to_vec().into());
                [fp4.codes().as_bytes().into(), blocks.into()].into_iter().chain(global).collect()
            }
            Weights::A8(a8) if self.packs_w8a8 => {
                vec![word_rows(a8.integers())?, stored(a8.integers().scales())?, shape]
            }
            Weights::A8(a8) => {
                let codes = a8.integers().codes().as_bytes();
                let signed = try_collect(codes.len(), codes.iter().map(|code| code.wrapping_sub(128)))?;
                vec![signed.into(), stored(a8.integers().scales())?]
            }
            Weights::Fp8A16(_) | Weights::KQuant(_) => {
                unreachable!("no scheme gives {}", weights.format_name())
            }
            Weights::Plain(plain) => vec![plain.values().as_bytes().into()],
        })
    }
}

/// The bytes of values as F16, BF16 or F32.
pub(super) fn floats(dtype: Dtype, values: &[f32]) -> Result<Vec<u8>> {
    let (count, values) = (values.len(), values.iter().copied());
    match dtype {
        Dtype::F16 => try_collect(2 * count, values.flat_map(|value| f16::from_f32(value).to_le_bytes())),
        Dtype::BF16 => try_collect(2 * count, values.flat_map(|value| bf16::from_f32(value).to_le_bytes())),
        _ => try_collect(4 * count, values.flat_map(f32::to_le_bytes)),
    }
}

/// The codes, with each row padded to whole words.
fn word_rows(weights: &IntWeights) -> Result<Cow<'_, [u8]>> {
    let codes = weights.codes();
    let padding = codes.row(0).len().next_multiple_of(4) - codes.row(0).len();
    if padding == 0 {
        return Ok(codes.as_bytes().into());
    }
    try_concat((0..codes.shape()[0]).flat_map(|row| [codes.row(row), &[0; 3][..padding]])).map(Cow::from)
}

/// 4-bit zero points, packed along N in little-endian words.
fn zero_point_words(weights: &IntWeights) -> Result<Vec<u8>> {
    let (n, groups) = (weights.shape()[0], weights.group_count());
    let mut bytes = try_zeroed::<u8>(4 * n.div_ceil(8) * groups)?;
    for at in 0..n * groups {
        let (row, group) = (at / groups, at % groups);
        bytes[4 * (row / 8 * groups + group) + row % 8 / 2] |= weights.zero_point(at) << (row % 2 * 4);
    }
    Ok(bytes)
}

/// Each byte holds W + 1 for one row of each quarter of the matrix.
fn bitnet_bytes(weights: &TernaryWeights) -> Result<Vec<u8>> {
    let [n, k] = weights.shape();
    let (quarter, mut codes) = (n / 4, vec![0; k]);
    let mut bytes = try_zeroed::<u8>(quarter * k)?;
    for row in 0..n {
        weights.codes().unpack_row(row, &mut codes);
        let shift = row / quarter * 2;
        bytes[row % quarter * k..]
            .iter_mut()
            .zip(&codes)
            .for_each(|(byte, code)| *byte |= (code - 1) << shift);
    }
    Ok(bytes)
}

/// A byte of positions and a byte of the mask each cover eight columns.
fn bitmask(weights: &SparseWeights) -> Result<Vec<u8>> {
    let mask = |nibble: u8| if nibble == 0 { 0 } else { 1 << (nibble & 3) | 1 << (nibble >> 2) };
    let positions = weights.positions.as_bytes();
    try_collect(positions.len(), positions.iter().map(|byte| mask(byte & 15) | mask(byte >> 4) << 4))
}
