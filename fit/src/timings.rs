//! The file of timings: a line of JSON for each product, compressed with xz.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use lowbit::backend::{Machine, Request, Shape, Task};
use lowbit_kernels::catalog::{PRODUCTS, Skeleton};
use lowbit_kernels::layout::Record;
use lzma_rust2::{XzOptions, XzReader, XzWriter};
use serde::{Deserialize, Serialize};

/// One call of one layer, and the times of the ways to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timed {
    pub card: String,
    pub model: String,
    pub layer: String,
    pub form: String,
    pub task: StoredTask,
    /// Each choice's text, and its microseconds.
    pub times: Vec<(String, f32)>,
}

/// A [`Task`], with names in place of the kernels' types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredTask {
    shared_bytes: [u32; 2],
    clusters: [u32; 8],
    format: String,
    #[serde(with = "StoredRecord")]
    record: Record,
    experts: u32,
    gated: bool,
    row_tiles: u32,
    steps: u32,
    pub m: u32,
    x: String,
    method: String,
    #[serde(default)]
    needs_quantizing: bool,
    may_quantize: bool,
    #[serde(default)]
    may_normalize: bool,
    #[serde(default)]
    may_gather: bool,
    byte_output: bool,
    routed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record")]
struct StoredRecord {
    float_bytes: u32,
    group_shift: u32,
    has_addends: bool,
    has_zero_points: bool,
    exact_in_bf16: bool,
    uniform_scales: bool,
}

impl StoredTask {
    pub fn of(Task { machine, shape, request }: &Task) -> Self {
        Self {
            shared_bytes: [machine.shared_bytes_per_block, machine.shared_bytes_per_sm],
            clusters: machine.clusters,
            format: shape.format.name.into(),
            record: shape.record,
            experts: shape.experts,
            gated: shape.gated,
            row_tiles: shape.row_tiles,
            steps: shape.steps,
            m: request.m,
            x: format!("{:?}", request.x),
            method: format!("{:?}", request.method),
            needs_quantizing: request.needs_quantizing,
            may_quantize: request.may_quantize,
            may_normalize: request.may_normalize,
            may_gather: request.may_gather,
            byte_output: request.byte_output,
            routed: request.routed,
        }
    }

    pub fn task(&self, skeleton: Skeleton) -> Result<Task> {
        let Self {
            clusters,
            record,
            experts,
            gated,
            row_tiles,
            steps,
            m,
            needs_quantizing,
            may_quantize,
            may_normalize,
            may_gather,
            byte_output,
            routed,
            ..
        } = *self;
        let [shared_bytes_per_block, shared_bytes_per_sm] = self.shared_bytes;
        let product = PRODUCTS.iter().find(|product| {
            product.format.name == self.format
                && format!("{:?}", product.x) == self.x
                && format!("{:?}", product.method) == self.method
        });
        let product = product.with_context(|| {
            format!("no kernel has {} weights, {} x and the method {}", self.format, self.x, self.method)
        })?;
        Ok(Task {
            machine: Machine {
                skeleton,
                target: skeleton.target(),
                shared_bytes_per_block,
                shared_bytes_per_sm,
                racecheck: false,
                clusters,
            },
            shape: Shape { format: product.format, record, experts, gated, row_tiles, steps },
            request: Request {
                m,
                x: product.x,
                method: product.method,
                needs_quantizing,
                may_quantize,
                may_normalize,
                may_gather,
                may_scale_y: false,
                byte_output,
                routed,
                batch_invariant: false,
            },
        })
    }
}

pub fn read(path: &Path) -> Result<Vec<Timed>> {
    let read = || -> Result<Vec<Timed>> {
        let lines = BufReader::new(XzReader::new(BufReader::new(File::open(path)?), true)).lines();
        lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect()
    };
    read().with_context(|| format!("cannot read the timings in {}", path.display()))
}

pub fn write(path: &Path, timings: &[Timed]) -> Result<()> {
    let mut writer = XzWriter::new(Vec::new(), XzOptions::with_preset(6))?;
    for timed in timings {
        writeln!(writer, "{}", serde_json::to_string(timed)?)?;
    }
    replace(path, &writer.finish()?)
}

/// Writes a whole file, or leaves the old one.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let mut file =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().context("it is no file")?)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
