//! Checkpoints.

use std::fmt::Debug;
use std::path::Path;

use lowbit::formats::checkpoint::{Checkpoint, CheckpointError, CheckpointErrorKind, StoredTensor};
use lowbit::formats::{Experts, Weights};

type Result<T> = std::result::Result<T, CheckpointError>;

fn functions<'a, P: AsRef<Path>, Names: IntoIterator<Item: AsRef<str>>>(_: &'a ()) {
    let _: fn(P) -> Result<Checkpoint> = Checkpoint::open;
    let _: fn(&Checkpoint, &str) -> Result<Weights> = Checkpoint::linear;
    let _: fn(&Checkpoint, Names) -> Result<Weights> = Checkpoint::fused;
    let _: fn(&Checkpoint, &str, &str) -> Result<Experts> = Checkpoint::experts;
    let _: fn(&Checkpoint) -> Vec<&str> = Checkpoint::layer_names;
    let _: fn(&'a Checkpoint, &str) -> Result<StoredTensor<'a>> = Checkpoint::tensor;

    let _: fn(&CheckpointError) -> CheckpointErrorKind = CheckpointError::kind;
    let _: fn(&CheckpointError) -> &Path = CheckpointError::file;
    let _: fn(&CheckpointError) -> Option<&str> = CheckpointError::tensor;

    let _: fn(&'a StoredTensor<'a>) -> &'a [usize] = StoredTensor::shape;
    let _: fn(&'a StoredTensor<'a>) -> &'a [u8] = StoredTensor::bytes;
    let _: fn(&'a StoredTensor<'a>) -> Result<Vec<f32>> = StoredTensor::to_f32;
}

fn variants() {
    use CheckpointErrorKind::{AlreadyExists, Io, Malformed, NotFound, Unsupported};
    let _ = [Io, NotFound, Malformed, Unsupported, AlreadyExists];
}

implement!([Checkpoint]: Debug);
implement!([StoredTensor]: Debug + Copy);
implement!([CheckpointError]: std::error::Error + Clone);
implement!([CheckpointErrorKind]: Debug + Copy + Eq);
