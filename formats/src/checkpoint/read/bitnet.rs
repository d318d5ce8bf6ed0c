//! BitNet b1.58, as `transformers` stores it.

use rayon::prelude::*;
use safetensors::Dtype;

use super::{add_bias, checked_shape, plain};
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::head::HEAD;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, exemption, known_names};
use crate::checkpoint::patterns::{Match, Patterns, READABLE};
use crate::quantize::{Scheme, quantize};
use crate::{Codes, TernaryWeights, Weights, buffer};

const UNCONVERTED: &str = "modules_to_not_convert";

#[derive(Debug)]
pub(in crate::checkpoint) struct Bitnet {
    /// `autobitlinear` multiplies by its scale after the bias; `bitlinear` divides before it.
    multiplies: bool,
    online: bool,
    /// Each with the error for the case that it cannot be read.
    unconverted: Patterns<CheckpointError>,
    /// `transformers` spares the head only if the config has no list of its own.
    spares_head: bool,
    inner_norm: Option<CheckpointError>,
}

impl Bitnet {
    pub fn parse(settings: &Section) -> Result<Self> {
        let mut unconverted = Patterns::default();
        let listed = settings.get::<Vec<String>>(&[UNCONVERTED])?;
        let spares_head = listed.is_none();
        for module in listed.unwrap_or_default() {
            let refusal = settings.unsupported(UNCONVERTED, &module, READABLE);
            // As `transformers` reads it: a pattern for a name's first whole parts, or else its last characters.
            unconverted.add(&format!(r"(?:{module})\b"), refusal.clone());
            unconverted.add(&format!(".*{}$", regex_lite::escape(&module)), refusal);
        }
        let has_norm = settings.get(&["use_rms_norm"])? == Some(true);
        Ok(Self {
            multiplies: settings.one_of(&["linear_class"], &["bitlinear", "autobitlinear"])? != "bitlinear",
            online: settings.one_of(&["quantization_mode"], &["offline", "online"])? == "online",
            unconverted,
            spares_head,
            inner_norm: has_norm
                .then(|| settings.unsupported("use_rms_norm", true, "layers with no norm inside them")),
        })
    }

    /// Whether the file holds real weights for this layer, which the model ternarises as it runs.
    pub fn has_master_weights(&self, layer: &Layer) -> Result<bool> {
        let name = if layer.is_tied_head { HEAD } else { layer.name };
        let is_spared = exemption(name).is_some_and(|kind| kind != "output head" || self.spares_head);
        // A stack is a parameter of its block, not a linear layer.
        if !self.online || layer.expert.is_some() || !layer.matrix.is_float() || is_spared {
            return Ok(false);
        }
        let names = known_names(name);
        match names
            .iter()
            .flat_map(|name| self.unconverted.matching(name))
            .max_by_key(|found| found.is_certain)
        {
            Some(Match { value: refusal, is_certain: false }) => {
                Err(refusal.clone().in_tensor(layer.matrix.name))
            }
            found => Ok(found.is_none()),
        }
    }

    fn refuse_inner_norm(&self, layer: &Layer) -> Result<()> {
        self.inner_norm.clone().map_or(Ok(()), |refusal| Err(refusal.in_tensor(layer.matrix.name)))
    }

    pub fn ternarise(&self, layer: &Layer) -> Result<Weights> {
        self.refuse_inner_norm(layer)?;
        layer.checked(quantize(&plain(layer)?, Scheme::Ternary, None))
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        self.refuse_inner_norm(layer)?;
        let packed = layer.matrix.of_type(Dtype::U8)?;
        super::refuse_stack(layer)?;
        let [quarter, k] = packed.matrix()?;
        let shape = checked_shape(layer, [4 * quarter, k])?;
        let stored = layer.required("weight_scale")?.shaped(&[1], "a BitNet layer")?;
        let scale = if self.multiplies { stored.finite()?[0] } else { stored.reciprocals()?[0] };

        let holds_a_three =
            |row: &[u8]| row.iter().fold(0, |both, byte| both | byte & byte >> 1) & 0b0101_0101 != 0;
        if let Some(row) = packed.bytes.par_chunks(k).position_first(holds_a_three) {
            return Err(
                packed.malformed(format_args!("row {row} holds the code 3, which is no ternary weight"))
            );
        }
        let mut bytes = layer.checked(buffer::try_zeroed(shape[0] * k.div_ceil(4)))?;
        bytes.par_chunks_mut(k.div_ceil(4)).enumerate().for_each(|(row, codes)| {
            read_row(&packed.bytes[row % quarter * k..][..k], row / quarter * 2, codes);
        });
        let codes = Codes::from_bytes(2, shape, bytes);
        let weights = layer.checked(codes.and_then(|codes| TernaryWeights::per_tensor(codes, scale)))?;
        add_bias(layer, weights.into(), if self.multiplies { scale } else { 1.0 })
    }
}

/// Collects the two bits from `shift` of each stored byte, four to a byte.
fn read_row(stored: &[u8], shift: usize, codes: &mut [u8]) {
    let squeeze = |four: [u8; 4]| {
        // The file stores W + 1, and a code is W + 2.
        let fields = (u32::from_le_bytes(four) >> shift & 0x0303_0303) + 0x0101_0101;
        let pairs = fields | fields >> 6;
        (pairs | pairs >> 12) as u8
    };
    let (whole, rest) = stored.as_chunks();
    codes.iter_mut().zip(whole).for_each(|(byte, &four)| *byte = squeeze(four));
    if !rest.is_empty() {
        codes[whole.len()] = squeeze(std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)));
    }
}
