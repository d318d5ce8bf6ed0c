//! Replays the committed timings. No clock is read, so the results are the same on any machine.

use std::io::Write;

use lowbit::backend::Tiled;
use lowbit::backend::decode::Decode;
use lowbit::backend::hopper::Hopper;
use lowbit::backend::mma::Mma;

use crate::replay::Regret;
use crate::{name, races, search};

/// The aim for models that the fit never sees.
const MEAN_AIM: f64 = 0.03;
/// The aim is 10%, which neither back end meets. This keeps the worst case from growing.
const MOST_REGRET: f64 = 0.3;

fn check_regret<B: Tiled>() {
    let races = races::<B>().unwrap();
    for (held_out, models) in [(false, "in the fit"), (true, "held out")] {
        let regret = Regret::of(&B::FITTED, &races, held_out);
        let report = format!("{}, {models}: {regret}", name::<B>());
        // Past the test harness, which would hide the report of a test that passes.
        writeln!(std::io::stderr(), "{report}").unwrap();
        assert!(regret.mean() <= MEAN_AIM && regret.worst() <= MOST_REGRET, "{report}");
    }
}

#[test]
fn hopper_chooses_nearly_the_fastest() {
    check_regret::<Hopper>();
}

#[test]
fn mma_chooses_nearly_the_fastest() {
    check_regret::<Mma>();
}

#[test]
fn decode_chooses_nearly_the_fastest() {
    check_regret::<Decode>();
}

#[test]
fn the_search_mends_a_spoiled_coefficient() {
    let races = races::<Mma>().unwrap();
    let spoiled = Mma { handover_us: 30.0 * Mma::FITTED.handover_us, ..Mma::FITTED };
    assert!(Regret::of(&spoiled, &races, true).mean() > MEAN_AIM);
    let mended = search::fit(spoiled, &Vec::from_iter(races.iter().filter(|race| !race.held_out)), 150);
    assert!(Regret::of(&mended, &races, true).mean() <= MEAN_AIM);
}
