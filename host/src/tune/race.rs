//! Times the choices for one call against one another.

use std::collections::HashSet;
use std::time::Duration;

use lowbit_formats::cases::Case;

use super::outcome::{TuneError, Tuned};
use crate::backend::{Choice, Entry};
use crate::device::{Device, DeviceKind};
use crate::error::{Error, Result};
use crate::gpu::{RawStream, Timer};
use crate::harness::{Failure, Placement, Staged, Track};

const MOST_LAUNCHES: usize = 1024;
/// The tokens, of each expert, and the channels that the reference checks.
const CHECKED: [usize; 2] = [32, 128];
/// A rival must take less than this share of the untuned time. A smaller gain may be noise.
const CLEAR_WIN: f64 = 0.99;

/// How much timing a card gets.
struct Effort {
    /// The cost model's favourites that all run in the heats.
    favourites: usize,
    /// The most candidates, with those that are there for being different.
    candidates: usize,
    /// How many go on to the final, beside the untuned choice.
    finalists: usize,
    /// The least time that a sample should take, which hides the start of a graph.
    sample_us: f64,
    heat_samples: usize,
    final_samples: usize,
    /// The pause before each sample of the final, since a card slows down under sustained load.
    rest: Duration,
}

const CARD: Effort = Effort {
    favourites: 24,
    candidates: 48,
    finalists: 4,
    sample_us: 1000.0,
    heat_samples: 3,
    final_samples: 9,
    rest: Duration::from_millis(5),
};

/// The emulator's times mean nothing, so it only goes through the motions.
const EMULATOR: Effort = Effort {
    favourites: 2,
    candidates: 3,
    finalists: 1,
    sample_us: 0.0,
    heat_samples: 1,
    final_samples: 1,
    rest: Duration::ZERO,
};

/// Quick heats for every candidate, and then a careful final for the best, whose results are checked.
/// The track's layer is the case's.
pub(super) fn race(device: &Device, track: &Track, case: &Case) -> Result<(Tuned, Entry), TuneError> {
    let effort = if device.kind() == DeviceKind::Emulator { EMULATOR } else { CARD };
    let (layer, m) = (track.layer(), case.output_shape()[0]);
    let stage = || Staged::new(device, case, Placement::default(), layer.workspace_bytes(m)?);
    let staged = stage()?;
    let offered = layer.task_and_choices(&staged.launch(device.stream().raw()))?;
    let Some((task, ranked)) = offered.filter(|(_, ranked)| !ranked.is_empty()) else {
        return Err(
            Error::Unsupported(format!("no kernel of this layer fits this card for {m} tokens")).into()
        );
    };
    let candidates = shortlist(&ranked, effort.favourites, effort.candidates);
    let untuned = candidates[0];

    // SAFETY: each `Staged` holds operands of its own for this case, whose weights are the track's.
    let time = |staged: &Staged, choice, timer| unsafe {
        track.time(&staged.launch(RawStream::DEFAULT), choice, timer)
    };
    let once = Timer { launches: track.lap(), samples: 1, rest: Duration::ZERO };
    let wanted = (effort.sample_us / time(&staged, untuned, once)?) as usize;
    let launches = wanted.clamp(1, MOST_LAUNCHES).next_multiple_of(track.lap());
    let heat = Timer { launches, samples: effort.heat_samples, rest: Duration::ZERO };
    let run_heat = |&choice| Ok((time(&staged, choice, heat)?, choice));
    let mut heats = candidates[1..].iter().map(run_heat).collect::<Result<Vec<_>>>()?;
    heats.sort_by(|a, b| a.0.total_cmp(&b.0));
    drop(staged);

    let expected = case.expected_sample(CHECKED[0], CHECKED[1]).map_err(Error::from)?.allow_all_zero();
    let run_final = |choice: Choice| {
        // Fresh poison, so that another choice's output cannot pass for this one's.
        let staged = stage()?;
        let time =
            time(&staged, choice, Timer { launches, samples: effort.final_samples, rest: effort.rest })?;
        match staged.check(&expected) {
            Ok(_) => Ok((time, choice)),
            Err(Failure::Error(error)) => Err(TuneError::Layer(error)),
            Err(failure) => Err(TuneError::WrongResult(format!("{choice} is wrong at M = {m}: {failure}"))),
        }
    };
    let untuned = run_final(untuned)?;
    let rivals = heats.iter().take(effort.finalists).map(|&(_, rival)| run_final(rival));
    let (tuned_us, winner) = winner(untuned, rivals.collect::<Result<_, _>>()?);
    let tuned = Tuned {
        m,
        untuned_us: untuned.0,
        tuned_us,
        kernel: winner.to_string(),
        candidates: candidates.len(),
    };
    Ok((tuned, Entry::new(&task, winner)))
}

/// The fastest rival if it is clearly faster, and otherwise the untuned choice. Each comes after its time.
fn winner<C>(untuned: (f64, C), rivals: Vec<(f64, C)>) -> (f64, C) {
    let fastest = rivals.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
    fastest.filter(|rival| rival.0 < CLEAR_WIN * untuned.0).unwrap_or(untuned)
}

/// The cost model's `favourites`, and then its best for each kernel and setting that they leave out, in case it
/// misjudges one: `most` in all.
pub fn shortlist(ranked: &[Choice], favourites: usize, most: usize) -> Vec<Choice> {
    let mut seen = HashSet::new();
    let mut is_new = |choice: &Choice| {
        let before = seen.len();
        seen.extend(choice.to_string().split(' ').map(str::to_owned));
        seen.len() > before
    };
    let worthy = ranked.iter().enumerate().filter(|&(rank, choice)| is_new(choice) || rank < favourites);
    worthy.map(|(_, &choice)| choice).take(most).collect()
}

#[cfg(test)]
mod tests {
    use super::winner;

    #[test]
    fn the_fastest_rival_wins_only_if_it_is_clearly_faster() {
        let untuned = (100.0, "untuned");
        assert_eq!(winner(untuned, vec![(95.0, "a"), (90.0, "b"), (120.0, "c")]), (90.0, "b"));
        assert_eq!(winner(untuned, vec![(99.5, "a"), (120.0, "b")]), untuned);
        assert_eq!(winner(untuned, vec![]), untuned);
    }
}
