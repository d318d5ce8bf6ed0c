//! The ways to run a decode product.

use std::fmt;

use lowbit_kernels::catalog::{Method, PRODUCTS, Product, Skeleton};
use lowbit_kernels::params::{DECODE_WARPS, Number, takes_f32_scales};

use crate::backend::task::{Request, Task};

/// A kernel, and how K is divided. The rest of a plan follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The kernel.
    pub product: &'static Product,
    /// The base-2 logarithm of the warps that share strips and take turns along K.
    pub k_shift: u32,
    /// Whether pairs of blocks take half of K each.
    pub paired: bool,
    /// Whether it applies the layer's norm.
    pub normalizes: bool,
    /// Whether it gathers the columns of x.
    pub gathers: bool,
}

impl Choice {
    pub(super) fn for_each(task: &Task, mut visit: impl FnMut(Self)) {
        let Request { may_normalize, may_gather, .. } = task.request;
        let mut visit_all = |normalizes: bool, gathers: bool| {
            let Some(product) = kernel(task, normalizes) else { return };
            for paired in [false, true] {
                for k_shift in 0..=DECODE_WARPS.ilog2() {
                    visit(Self { product, k_shift, paired, normalizes, gathers });
                }
            }
        };
        visit_all(may_normalize, may_gather);
        // Every block readies all of its x. Past some tokens it is faster for a prologue to do that once.
        if may_normalize || may_gather {
            visit_all(false, false);
        }
    }

    /// Whether it does a prologue's work.
    pub(super) fn readies_x(self) -> bool {
        self.normalizes || self.gathers
    }
}

/// The kernel that does least work for this task, if any gives a right result.
pub(super) fn kernel(Task { machine, shape, request }: &Task, normalizes: bool) -> Option<&'static Product> {
    // A norm leaves bf16, whatever x was.
    let x = if normalizes { Number::Bf16 } else { request.x };
    let takes_records = |&Product { format, method, run, .. }: &Product| {
        run.ilog2() <= shape.record.group_shift
            && (shape.record.float_bytes != 4 || takes_f32_scales(format, method, run))
            && (!shape.record.has_addends || method == Method::Precise)
    };
    let serves = |product: &&Product| {
        product.skeleton == Skeleton::Decode(machine.skeleton.target())
            && !request.routed
            && !request.batch_invariant
            && request.m <= product.tokens
            && product.x == x
            // The precise method rounds the weights to x's type, and f16 x is promised more than bf16 has.
            && (x == request.x || product.method != Method::Precise)
            && product.format == shape.format
            && takes_records(product)
    };
    let work =
        |product: &&Product| (product.method != Method::Summed, product.tokens, u32::MAX - product.run);
    PRODUCTS.iter().filter(serves).min_by_key(work)
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} turns={} slices={}",
            self.product.name,
            1 << self.k_shift,
            1 << u32::from(self.paired)
        )?;
        f.write_str(if self.normalizes { " normalizes" } else { "" })?;
        f.write_str(if self.gathers { " gathers" } else { "" })
    }
}
