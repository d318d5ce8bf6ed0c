//! The settings of GPTQ, AWQ and auto-round, which share two layouts and may differ from layer to layer.

use std::collections::HashMap;

use super::packing::parse_groups;
use super::unapplied::check_keys;
use super::{awq, gptq};
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, known_names};
use crate::checkpoint::patterns::Patterns;
use crate::{Groups, Weights};

const BITS: &[&str] = &["bits", "w_bit", "wbits"];

/// auto-round's names for the layouts. The first is its default.
const PACKING_FORMATS: [(&str, Layout); 9] = [
    ("auto_round:auto_gptq", Layout::Gptq { version_1: true }),
    ("auto_round:gptq", Layout::Gptq { version_1: true }),
    ("auto_gptq", Layout::Gptq { version_1: true }),
    ("auto", Layout::Gptq { version_1: true }),
    ("auto_round", Layout::Gptq { version_1: false }),
    ("auto_round:gptqmodel", Layout::Gptq { version_1: false }),
    ("auto_round:auto_awq", Layout::Awq),
    ("auto_round:awq", Layout::Awq),
    ("auto_awq", Layout::Awq),
];

#[derive(Debug)]
pub(in crate::checkpoint) struct Integer {
    layout: Layout,
    /// False where AWQ's config says that there are none.
    needs_zero_points: bool,
    /// The model's own come first.
    choices: Vec<Choice>,
    /// The places of the model's own, and of the others that lowbit reads, no two of which are alike.
    distinct: Vec<usize>,
    /// Places in `choices`, by a layer's name.
    named: HashMap<String, usize>,
    patterns: Patterns<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Layout {
    /// Version 1 stores zero points less one.
    Gptq {
        version_1: bool,
    },
    Awq,
}

/// The settings that a layer may have of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Packing {
    pub bits: u32,
    pub groups: Groups,
    pub symmetric: bool,
    pub act_order: bool,
}

#[derive(Debug)]
struct Choice {
    packing: Packing,
    /// It belongs only to the layers that have these settings.
    refusal: Option<CheckpointError>,
}

impl Integer {
    pub fn gptq(settings: &Section) -> Result<Self> {
        if settings.get(&["is_marlin_format"])? == Some(true) {
            return Err(settings.unsupported("is_marlin_format", true, "the formats gptq, gptq_v2"));
        }
        let version_1 = settings.one_of(&["checkpoint_format", "format"], &["gptq", "gptq_v2"])? == "gptq";
        let defaults = Packing {
            bits: settings.require(BITS)?,
            groups: Groups::PerChannel,
            symmetric: true,
            act_order: false,
        };
        Self::parse(settings, Layout::Gptq { version_1 }, &defaults)
    }

    pub fn awq(settings: &Section) -> Result<Self> {
        settings.one_of(&["version", "format", "checkpoint_format"], &["gemm"])?;
        if let Some(backend @ ("llm-awq" | "llm_awq")) = settings.name(&["backend"])?.as_deref() {
            return Err(settings.unsupported("backend", backend, "AutoAWQ's gemm layout"));
        }
        // Quark can pack channels in their natural order too.
        settings.one_of(&["pack_method"], &["reorder"])?;
        let needs_zero_points = settings.get(&["zero_point"])?.unwrap_or(true);
        let defaults = Packing { bits: 4, groups: Groups::Size(128), symmetric: false, act_order: false };
        Ok(Self { needs_zero_points, ..Self::parse(settings, Layout::Awq, &defaults)? })
    }

    pub fn auto_round(settings: &Section) -> Result<Self> {
        let defaults = Packing { bits: 4, groups: Groups::Size(128), symmetric: true, act_order: false };
        Self::parse(settings, parse_packing_format(settings)?.1, &defaults)
    }

    fn parse(settings: &Section, layout: Layout, defaults: &Packing) -> Result<Self> {
        check_types(settings)?;
        let packing = Packing::parse(settings, defaults)?;
        let choices = vec![Choice { refusal: layout.check_bits(settings, packing.bits).err(), packing }];
        let mut model = Self {
            layout,
            needs_zero_points: true,
            choices,
            distinct: vec![0],
            named: HashMap::new(),
            patterns: Patterns::default(),
        };
        // GPTQModel's keys match a name's start, and one with `-:` leaves layers unquantised.
        for (key, own) in settings.sections_under("dynamic")? {
            if !key.starts_with("-:") {
                let choice = model.add_choice(&own);
                model.patterns.add(key.strip_prefix("+:").unwrap_or(&key), choice);
            }
        }
        // auto-round's keys are names, or else patterns for any part of one.
        for (key, own) in settings.sections_under("extra_config")? {
            let choice = model.add_choice(&own);
            model.patterns.add(&format!(".*(?:{key})"), choice);
            model.named.insert(key, choice);
        }
        model.check_packing_format(settings)?;
        match &model.choices[..] {
            [Choice { refusal: Some(refusal), .. }] => Err(refusal.clone()),
            _ => Ok(model),
        }
    }

    /// People change auto-round's `quant_method` by hand, and leave its `packing_format`.
    fn check_packing_format(&self, settings: &Section) -> Result<()> {
        if settings.name(&["packing_format"])?.is_none() {
            return Ok(());
        }
        let (name, layout) = parse_packing_format(settings)?;
        // Symmetric zero points show their own version.
        let is_moot = ![layout, self.layout].contains(&Layout::Awq)
            && self.choices.iter().all(|choice| choice.packing.symmetric);
        if layout == self.layout || is_moot {
            return Ok(());
        }
        let cause = format_args!("is `{name}`, which is not the layout that `quant_method` names");
        Err(settings.malformed("packing_format", cause))
    }

    fn add_choice(&mut self, own: &Section) -> usize {
        let parsed = Packing::parse(own, &self.choices[0].packing);
        let packing = parsed.as_ref().unwrap_or(&self.choices[0].packing).clone();
        let refusal = parsed
            .and_then(|_| self.layout.check_bits(own, packing.bits))
            .and_then(|()| check_types(own))
            .and_then(|()| check_keys(own))
            .err();
        if refusal.is_none() {
            let is_alike =
                |&&at: &&usize| self.choices[at].packing == packing && self.choices[at].refusal.is_none();
            if let Some(&at) = self.distinct.iter().find(is_alike) {
                return at;
            }
            self.distinct.push(self.choices.len());
        }
        self.choices.push(Choice { packing, refusal });
        self.choices.len() - 1
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        super::refuse_stack(layer)?;
        let Choice { packing, refusal } = self.choose(layer);
        match (refusal, self.layout) {
            (Some(refusal), _) => Err(refusal.clone().in_tensor(layer.matrix.name)),
            (None, Layout::Gptq { version_1 }) => gptq::read(layer, packing, version_1),
            (None, Layout::Awq) => awq::read(layer, packing, self.needs_zero_points),
        }
    }

    /// The closest settings that the layer's shapes fit. Those that do not name it come last, since a config may
    /// use the names that modules have once they are loaded.
    fn choose(&self, layer: &Layer) -> &Choice {
        let names = known_names(layer.name);
        let named = names.iter().filter_map(|name| self.named.get(name).copied());
        let matched = names.iter().flat_map(|name| self.patterns.matching(name)).map(|found| *found.value);
        let ranked: Vec<_> =
            named.chain(matched).chain(self.distinct.iter().copied()).map(|at| &self.choices[at]).collect();
        ranked.iter().find(|choice| self.layout.fits(layer, &choice.packing)).unwrap_or(&ranked[0])
    }
}

impl Layout {
    fn check_bits(self, settings: &Section, bits: u32) -> Result<()> {
        match (self, bits) {
            (_, 4) | (Self::Gptq { .. }, 8) => Ok(()),
            (Self::Gptq { .. }, _) => Err(settings.unsupported(BITS[0], bits, "4 and 8 bits")),
            (Self::Awq, _) => Err(settings.unsupported(BITS[0], bits, "4 bits")),
        }
    }

    fn fits(self, layer: &Layer, packing: &Packing) -> bool {
        let shape = |part| layer.peek(part)?.matrix().ok();
        let (Ok([rows, columns]), Some([groups, n]), bits @ 1..=8) =
            (layer.matrix.matrix(), shape("scales"), packing.bits as usize)
        else {
            return false;
        };
        let (k, words) = match self {
            Self::Gptq { .. } => {
                (gptq::columns(layer, rows, packing.bits), shape("qzeros").map(|[_, words]| words))
            }
            Self::Awq => (rows, Some(columns)),
        };
        words == Some((n * bits).div_ceil(32)) && groups == packing.groups.count(k)
    }
}

impl Packing {
    fn parse(settings: &Section, defaults: &Self) -> Result<Self> {
        Ok(Self {
            bits: settings.get(BITS)?.unwrap_or(defaults.bits),
            groups: parse_groups(settings, &["group_size", "q_group_size"])?
                .unwrap_or(defaults.groups.clone()),
            symmetric: settings.get(&["sym"])?.unwrap_or(defaults.symmetric),
            act_order: settings.get(&["desc_act", "act_order"])?.unwrap_or(defaults.act_order),
        })
    }
}

fn parse_packing_format(settings: &Section) -> Result<(&'static str, Layout)> {
    let name = settings.one_of(&["packing_format"], &PACKING_FORMATS.map(|(name, _)| name))?;
    Ok(PACKING_FORMATS.into_iter().find(|(known, _)| *known == name).unwrap_or(PACKING_FORMATS[0]))
}

fn check_types(settings: &Section) -> Result<()> {
    settings.one_of(&["pack_dtype"], &["int32", "torch.int32"])?;
    match settings.name(&["data_type"])? {
        // auto-round's names tell how it rounded too, as in `rtn_int_sym`.
        Some(name) if !name.split('_').any(|word| word.starts_with("int")) => {
            Err(settings.unsupported("data_type", name, "int"))
        }
        _ => Ok(()),
    }
}
