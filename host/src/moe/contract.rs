//! What an expert block accepts. The rules are the same on every device.

use lowbit_formats::DType::{self, Bf16, F16, F32, I32, I64, U32};
use lowbit_formats::moe::MoeWeights;

use crate::backend::{MoeCall, MoeOptions, Region};
use crate::error::{Error, Result, ensure};
use crate::launch::{MoeLaunch, check_address, check_in_place, check_outputs_apart, check_workspace};

const TAKER: &str = "an expert block";
const REALS: &[DType] = &[F16, Bf16, F32];

#[derive(Clone, Copy, Debug)]
pub struct Contract {
    pub hidden: usize,
    pub experts: usize,
    /// The router's, if there is one.
    pub top_k: Option<usize>,
}

impl Contract {
    pub fn of(block: &MoeWeights) -> Self {
        let top_k = block.router().map(|router| router.selection().top_k);
        Self { hidden: block.hidden_size(), experts: block.expert_count(), top_k }
    }

    /// The experts of each token of a launch.
    pub fn top_k_of(&self, launch: &MoeLaunch) -> Result<usize> {
        launch.choices.map(|choices| choices.top_k).or(self.top_k).ok_or_else(|| {
            Error::Invalid(
                "this block has no router, so the call needs each token's expert ids and weights".into(),
            )
        })
    }

    /// Checks a launch, and gives the call to make, unless there are no tokens.
    pub fn reduce(
        &self,
        launch: &MoeLaunch,
        options: MoeOptions,
        workspace_bytes: usize,
        status: u64,
    ) -> Result<Option<MoeCall>> {
        let MoeLaunch { m, x, y, c, choices, workspace, stream, .. } = *launch;
        let (beta, top_k) = (options.beta, self.top_k_of(launch)?);
        x.check_type("x", &[F16, Bf16], TAKER)?;
        y.check_type("y", REALS, TAKER)?;
        c.map_or(Ok(()), |c| c.check_type("c", REALS, TAKER))?;
        ensure!(c.is_some() || beta == 0.0, "beta is {beta}, so the call needs c");
        if let Some(id_type) = choices.map(|choices| choices.id_type) {
            ensure!(
                [I32, U32, I64].contains(&id_type),
                "the expert ids are {id_type}, but must be i32, u32 or i64"
            );
        }
        if m == 0 {
            return Ok(None);
        }

        if let Some(choices) = choices {
            check_address("the tensor of expert ids", choices.ids, choices.id_type.size() as u64)?;
            check_address("the tensor of expert weights", choices.weights, F32.size() as u64)?;
        }
        check_workspace(workspace, launch.workspace_bytes, m, workspace_bytes)?;
        let shape = [m, self.hidden];
        let (x, y) = (x.checked("x", shape)?, y.checked("y", shape)?);
        let c = c.filter(|_| beta != 0.0).map(|c| c.checked("c", shape)).transpose()?;
        check_in_place(c, y)?;
        let table = |address: u64, dtype: DType| Region::dense(address, m * top_k * dtype.size());
        let inputs = [
            ("x", Some(x.region(shape))),
            ("a part of c", c.filter(|&c| c != y).map(|c| c.region(shape))),
            ("the expert ids", choices.map(|choices| table(choices.ids, choices.id_type))),
            ("the expert weights", choices.map(|choices| table(choices.weights, F32))),
        ];
        check_outputs_apart(y.region(shape), (workspace, workspace_bytes), &inputs)?;
        Ok(Some(MoeCall { m, x, y, c, choices, top_k, status, options, workspace, stream }))
    }
}
