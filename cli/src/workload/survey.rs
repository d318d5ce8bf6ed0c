//! Finds a model's distinct shapes and formats.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use lowbit::{Checkpoint, Device, Experts, Scheme, Weights};
use lowbit_formats::cases::Op;
use lowbit_formats::checkpoint::{Export, ExportOptions};

use super::blocks::{Block, Form, blocks};
use super::{Matrices, Origin, Subject};
use crate::describe::describe;
use crate::fold::fold;

pub struct Source {
    pub checkpoint: Checkpoint,
    pub quantize: Option<Scheme>,
}

pub struct Survey {
    pub subjects: Vec<Subject>,
    pub left_out: Vec<LeftOut>,
}

/// Layers that are not timed. Both fields are ready to print.
pub struct LeftOut {
    pub layers: String,
    pub reason: String,
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.layers, self.reason)
    }
}

/// All that two launches must share to be timed as one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    op: Op,
    shape: [usize; 2],
    description: String,
}

/// What decides a block's [`Kind`], and is known without reading its weights.
#[derive(PartialEq, Eq, Hash)]
struct Outline {
    module: String,
    form: Form,
    routed: bool,
    parts: Vec<String>,
    sizes: Vec<Option<usize>>,
}

impl Source {
    pub fn survey(&self, device: &Device, chosen: &[Op]) -> Result<Survey> {
        let (mut names, mut left_out) = (self.checkpoint.layer_names(), Vec::new());
        if let Some(scheme) = self.quantize {
            let mut options = ExportOptions::default();
            options.lowbit_only = true;
            let plan = Export::plan_with(&self.checkpoint, scheme, &options)?;
            let skipped: HashSet<_> = plan.skipped().iter().map(|(name, _)| *name).collect();
            names.retain(|name| !skipped.contains(name));
            left_out
                .extend(plan.skipped().iter().map(|(name, reason)| (name.to_string(), reason.to_string())));
        }

        let (mut kinds, mut places) = (Vec::<(Kind, Vec<Block>)>::new(), HashMap::new());
        let mut verdicts = HashMap::new();
        let mut pending: Vec<Block> = blocks(&names).into_iter().rev().collect();
        while let Some(block) = pending.pop() {
            let judge = || self.kind(&block, device, chosen).map_err(|error| format!("{error:#}"));
            let verdict = verdicts.entry(self.outline(&block)).or_insert_with(judge);
            let parts = block.split();
            let reason = match verdict {
                Ok(kind) if chosen.is_empty() || chosen.contains(&kind.op) => {
                    let place = *places.entry(kind.clone()).or_insert(kinds.len());
                    if place == kinds.len() {
                        kinds.push((kind.clone(), Vec::new()));
                    }
                    kinds[place].1.push(block.clone());
                    None
                }
                Ok(kind) => Some(format!("--op does not name {}", kind.op)),
                Err(reason) => Some(reason.clone()),
            };
            if let Some(reason) = reason.filter(|_| parts.is_empty()) {
                left_out.extend(block.names().map(|name| (name, reason.clone())));
            }
            // Some hosts join layers and some do not, so both ways count.
            pending.extend(parts.into_iter().rev());
        }

        let subject = |(Kind { op, description, .. }, mut blocks): (Kind, Vec<Block>)| {
            let names: Vec<String> = blocks.iter().flat_map(Block::names).collect();
            let layers =
                fold(names.iter().map(|name| (name.as_str(), ()))).into_iter().map(|row| row.name).collect();
            Subject { op, origin: Some(Origin { block: blocks.swap_remove(0), layers, description }) }
        };
        let left_out = fold(left_out.iter().map(|(name, reason)| (name.as_str(), reason)));
        Ok(Survey {
            subjects: kinds.into_iter().map(subject).collect(),
            left_out: left_out
                .into_iter()
                .map(|row| LeftOut { layers: row.name, reason: row.likeness.clone() })
                .collect(),
        })
    }

    /// Experts are too many to read, and plain layers too slow to quantise. So those count as alike whose sizes
    /// agree and whose names differ only in numbers. Every other layer is read.
    fn outline(&self, block: &Block) -> Outline {
        let mut module = block.modules[0].clone();
        if block.is_of_experts() || self.quantize.is_some() {
            module.retain(|letter| !letter.is_ascii_digit());
        }
        let sizes = block.layers().map(|name| self.checkpoint.stored_bytes(&name).ok()).collect();
        Outline { module, form: block.form, routed: block.routed, parts: block.parts.clone(), sizes }
    }

    /// Fails, with the reason, for a block that is not to be timed as one launch.
    fn kind(&self, block: &Block, device: &Device, chosen: &[Op]) -> Result<Kind> {
        if block.routed {
            // Whether this format stacks at all is known long before every expert is read.
            Experts::new(self.load_module(block, &block.modules[0])?.0)?;
        }
        let (up, gate) = self.load(block)?;
        let op = match (up[0].format_name(), &gate) {
            // Most such matrices of a quantised model are embeddings or routers, which no layer runs.
            ("plain", _) if !chosen.contains(&Op::Plain) => bail!("not quantised"),
            ("fp8", Some(_)) => Op::Swiglu,
            ("sparse-fp8", _) => Op::Sparse,
            (format, _) => format.parse().ok().with_context(|| format!("{format} layers cannot be timed"))?,
        };
        ensure!(
            up[0].has_gpu_kernel() || device.kind() == lowbit::DeviceKind::Cpu,
            "only the CPU runs this form of {op}"
        );
        let form = match block.form {
            Form::Alone => "",
            Form::Fused => "fused, ",
            Form::Gated | Form::GateAndUp => "gated, ",
        };
        let experts = match (block.routed, block.is_of_experts()) {
            (true, _) => format!("{} experts in one launch, ", up.len()),
            (false, true) => "one expert, ".into(),
            (false, false) => String::new(),
        };
        Ok(Kind { op, shape: up[0].shape(), description: format!("{experts}{form}{}", describe(&up[0])) })
    }

    pub fn load(&self, block: &Block) -> Result<Matrices> {
        let (mut ups, mut gates) = (Vec::new(), Vec::new());
        for module in &block.modules {
            let (up, gate) = self.load_module(block, module)?;
            ups.extend(up);
            gates.extend(gate.into_iter().flatten());
        }
        let is_gated = !gates.is_empty();
        if block.routed {
            // Experts that were calibrated apart then share one scale for x.
            let stack = |experts| Experts::stack(experts).map(|stack| stack.as_slice().to_vec());
            ups = stack(ups)?;
            gates = if is_gated { stack(gates)? } else { gates };
        }
        ups.iter().zip(&gates).try_for_each(|(up, gate)| up.check_gate(gate))?;
        Ok((ups, is_gated.then_some(gates)))
    }

    fn load_module(&self, block: &Block, module: &str) -> Result<Matrices> {
        let read = |part: &String| {
            Ok(match (self.checkpoint.linear(&format!("{module}{part}"))?, self.quantize) {
                (Weights::Plain(plain), Some(scheme)) => lowbit::quantize(&plain, scheme, None)?,
                (weights, _) => weights,
            })
        };
        let mut parts = block.parts.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(match block.form {
            Form::Alone => (parts, None),
            Form::Fused => (vec![Weights::fuse(&parts)?], None),
            Form::Gated => (parts.split_off(1), Some(parts)),
            Form::GateAndUp => {
                let rows = parts[0].n();
                (vec![parts[0].slice_n(rows / 2..rows)?], Some(vec![parts[0].slice_n(0..rows / 2)?]))
            }
        })
    }
}
