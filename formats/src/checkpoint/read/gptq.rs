//! GPTQ, as AutoGPTQ and GPTQModel write it.

use safetensors::Dtype;

use super::packing::{self, field, fields_per_word, words};
use super::{checked_shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::{Groups, IntWeights, Weights};

#[derive(Debug)]
pub(in crate::checkpoint) struct Gptq {
    bits: u32,
    groups: Groups,
    symmetric: bool,
    act_order: bool,
    /// The label says that zero points are stored less one.
    version_1: bool,
    /// GPTQModel's `dynamic` changes the settings of some layers.
    varies_by_layer: bool,
}

impl Gptq {
    pub fn parse(settings: &Section) -> Result<Self> {
        if settings.get(&["is_marlin_format"])? == Some(true) {
            return Err(settings.unsupported("is_marlin_format", true, "the formats gptq, gptq_v2"));
        }
        Ok(Self {
            version_1: settings.one_of(&["checkpoint_format", "format"], &["gptq", "gptq_v2"])? == "gptq",
            bits: packing::parse_bits(settings, &["bits"], &[4, 8])?,
            groups: packing::parse_groups(settings, &["group_size"])?.unwrap_or(Groups::PerChannel),
            symmetric: settings.get(&["sym"])?.unwrap_or(true),
            act_order: settings.get(&["desc_act"])?.unwrap_or(false),
            varies_by_layer: settings.section("dynamic")?.is_some(),
        })
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        let packed = layer.matrix_named("qweight")?.of_type(Dtype::I32)?;
        let (scales, zeros) = (layer.required("scales")?, layer.required("qzeros")?);
        let [depth, n] = packed.matrix()?;
        let bits = if self.varies_by_layer { bits_from_shapes(n, zeros)? } else { self.bits };
        let per_word = fields_per_word(bits);
        let index = layer.optional("g_idx");
        // Only `g_idx` can tell that the last word is not full.
        let indexed_k = index.map(|index| index.shape.iter().product::<usize>());
        let k = indexed_k.filter(|k| k.div_ceil(per_word) == depth).unwrap_or(depth * per_word);
        let shape = checked_shape(layer, [n, k])?;

        let count = if self.varies_by_layer { scales.matrix()?[0] } else { self.groups.count(k) };
        let groups = if index.is_some() || self.varies_by_layer || (self.act_order && count > 1) {
            packing::indexed_groups(layer.required("g_idx")?, shape, count)?
        } else {
            self.groups.clone()
        };
        let scales = packing::scales(scales, shape, &groups)?;
        let offset = self.zero_offset(zeros, bits);
        let read_point = |word: u32, index| field(word.wrapping_add(offset), bits, index);
        let zero_points = packing::zero_points(zeros, bits, shape, &groups, read_point)?;
        let weights = matrix::transpose(words(&packed), n)
            .and_then(|words| packing::codes_from_words(bits, shape, words))
            .and_then(|codes| IntWeights::new(codes, groups, scales)?.with_zero_points(zero_points));
        layer.checked(weights).map(Weights::from)
    }

    /// What to add to a whole word of stored zero points. Version 1 subtracted across the word, with borrows.
    fn zero_offset(&self, zeros: StoredTensor, bits: u32) -> u32 {
        let ones = u32::MAX / ((1 << bits) - 1);
        let middle = ones << (bits - 1);
        // A symmetric zero point is always the middle code, which exposes a wrong label.
        let all_are = |value: u32| words(&zeros).iter().all(|word| *word == value.to_le_bytes());
        match self.symmetric {
            true if all_are(middle) => 0,
            true if all_are(middle - ones) => ones,
            _ => u32::from(self.version_1) * ones,
        }
    }
}

fn bits_from_shapes(n: usize, zeros: StoredTensor) -> Result<u32> {
    let [_, across] = zeros.matrix()?;
    [4, 8].into_iter().find(|&bits| n.div_ceil(fields_per_word(bits)) == across).ok_or_else(|| {
        zeros.unsupported(format_args!(
            "{across} words for {n} channels is neither 4 nor 8 bits, which lowbit reads"
        ))
    })
}
