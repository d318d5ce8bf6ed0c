//! The tuner and its file. The environment names the folder, so each test runs in a process of its own.

use std::fs;

use anyhow::{Context, Result, ensure};
use lowbit::backend::{Choice, fingerprint};
use lowbit::{Device, Experts, Gated, TuneError, Tuned, Tuner};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use serde_json::{Value, json};

use crate::support::{ALIGNED, Rig, Trial, is_fp8, run_apart};

tests!([emulator, emulator_sm80] together: [
    later_layers_run_the_winners,
    only_a_valid_stored_choice_is_used,
    an_entry_for_a_changed_kernel_is_kept_but_not_used,
    a_damaged_or_foreign_file_is_ignored_with_a_warning,
    a_failure_leaves_the_file_alone,
]);

mod wide {
    use super::*;
    tests!([emulator] together: [a_winner_gives_way_to_tiles_that_fit_better, a_released_file_keeps_every_entry]);
}

mod normed {
    use super::*;
    tests!([emulator] together: [a_norm_has_its_own_winners_only_where_a_product_can_apply_it]);
}

mod timed {
    use super::*;
    tests!([cuda] together: [later_layers_run_the_winners]);
}

const INNER: &str = "LOWBIT_TEST_TUNING";

/// Runs `test` with an empty tuning folder. The outer process gets its warnings, and the inner one `None`.
fn in_empty_folder(rig: &Rig, test: impl FnOnce(&Device) -> Result<()>) -> Option<Vec<String>> {
    if std::env::var_os(INNER).is_some() {
        test(&rig.target().open()).unwrap();
        return None;
    }
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("not yet/made");
    let errors = run_apart(rig.name(), &[(INNER, "1".as_ref()), ("LOWBIT_TUNING_DIR", folder.as_os_str())]);
    Some(errors.lines().filter(|line| line.starts_with("lowbit: warning")).map(str::to_owned).collect())
}

fn spec(op: Op, m: usize) -> Spec {
    Spec::new(op, [m, 136, 528], Data::Exact, 21)
}

fn tune(tuner: &Tuner, spec: &Spec) -> Result<Vec<Tuned>> {
    let case = Case::generate(spec)?;
    let experts = || Experts::new(case.weights.clone());
    Ok(match (case.spec.grouping, &case.gate) {
        (None, None) => tuner.tune(&case.weights[0]),
        (None, Some(gate)) => tuner.tune_gated(Gated { up: &case.weights[0], gate: &gate[0] }),
        (Some(_), None) => tuner.tune_experts(&experts()?),
        (Some(_), Some(gate)) => {
            tuner.tune_gated_experts(Gated { up: &experts()?, gate: &Experts::new(gate.clone())? })
        }
    }?)
}

/// The choice of this layer for `m` tokens.
fn choice(trial: &Trial, m: usize) -> Result<String> {
    Ok(trial.layer.describe(m)?.split(':').next().unwrap_or_default().to_owned())
}

fn read(tuner: &Tuner) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(tuner.path())?)?)
}

/// Makes this choice the third entry's winner.
fn plant(file: &mut Value, choice: Choice) -> Result<()> {
    file["entries"][2]["choice"] = json!(choice.to_string());
    file["entries"][2]["kernel"] = json!(fingerprint(choice.product().name).context("it has no PTX")?);
    Ok(())
}

/// Tunes int4 for M = 1, 2 and 4. Gives the file, with the cost model's last choice planted as M = 4's winner.
fn planted(device: &Device) -> Result<(Tuner, Value)> {
    let tuner = Tuner::new(device)?.max_m(4);
    tune(&tuner, &spec(Op::Int4, 1))?;
    let last =
        Trial::of(device, &spec(Op::Int4, 4))?.choices(ALIGNED)?.pop().context("there is no choice")?;
    let mut file = read(&tuner)?;
    ensure!(file["entries"][2]["m"] == 4, "{file}");
    plant(&mut file, last)?;
    Ok((tuner, file))
}

fn later_layers_run_the_winners(rig: &Rig) {
    let warnings = in_empty_folder(rig, |device| {
        // A GPU packs hundreds of megabytes for each layer, so it gets fewer, and ones that need few copies.
        let (ops, shape) =
            rig.effort((Op::ALL.to_vec(), [3, 136, 528]), (vec![Op::Int4, Op::Swiglu], [3, 4096, 4096]));
        let mut specs: Vec<Spec> = ops.into_iter().map(|op| Spec::new(op, shape, Data::Exact, 21)).collect();
        for mut routed in specs.clone().into_iter().filter(|spec| is_fp8(spec.op)) {
            routed.grouping = Some(Grouping::PrefixSums(3));
            specs.push(routed);
        }
        let tuner = Tuner::new(device)?.max_m(3);
        // Tuners that run at once keep one another's entries.
        let results = std::thread::scope(|scope| {
            let threads = Vec::from_iter(specs.iter().map(|spec| scope.spawn(|| tune(&tuner, spec))));
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no tuner panics"))
                .collect::<Result<Vec<_>>>()
        })?;
        tune(&tuner.clone().max_m(1), &specs[0])?;
        let entries = read(&tuner)?["entries"].as_array().map(Vec::len);
        ensure!(entries == Some(3 * specs.len()), "there are {entries:?} entries");

        for (spec, results) in specs.iter().zip(results) {
            let trial = Trial::of(device, spec)?;
            ensure!(results.iter().map(|tuned| tuned.m).eq([1, 2, 4]), "[{spec}] gives {results:?}");
            for tuned in &results[1..] {
                ensure!(tuned.candidates > 1, "[{spec}] had no race: {tuned:?}");
                ensure!(choice(&trial, tuned.m)? == tuned.kernel, "[{spec}] does not run {tuned:?}");
            }
            trial.check(ALIGNED, None)?;
        }
        Ok(())
    });
    assert_eq!(warnings.unwrap_or_default(), [""; 0]);
}

fn a_norm_has_its_own_winners_only_where_a_product_can_apply_it(rig: &Rig) {
    in_empty_folder(rig, |device| {
        let tuner = Tuner::new(device)?.max_m(16);
        tune(&tuner, &spec(Op::Ternary, 1))?;
        let results = tune(&tuner.clone().rms_norm(true), &spec(Op::Ternary, 1))?;
        // M = 16 has one entry for both, and each smaller power of two has one for each.
        let entries = read(&tuner)?["entries"].as_array().map(Vec::len);
        ensure!(entries == Some(9), "there are {entries:?} entries");
        let trial = Trial::of(device, &spec(Op::Ternary, 3).normed())?;
        for tuned in results {
            ensure!(choice(&trial, tuned.m)? == tuned.kernel, "the layer does not run {tuned:?}");
        }
        Ok(())
    });
}

fn only_a_valid_stored_choice_is_used(rig: &Rig) {
    in_empty_folder(rig, |device| {
        let layer = || Trial::of(device, &spec(Op::Int4, 3));
        let (untuned, earlier) = (choice(&layer()?, 4)?, layer()?);
        let (tuner, mut file) = planted(device)?;
        let stored = file["entries"][2]["choice"].as_str().context("there is no choice")?.to_owned();
        ensure!(stored != untuned, "the layer has only one choice");
        fs::write(tuner.path(), file.to_string())?;
        let later = layer()?;
        fs::remove_file(tuner.path())?;
        ensure!(
            choice(&later, 3)? == stored && choice(&later, 4)? == stored,
            "the stored choice is not used"
        );
        ensure!(choice(&later, 5)? == choice(&earlier, 5)?, "it is used past its M");
        ensure!(choice(&earlier, 4)? == untuned, "a layer that was built before has changed");
        later.check(ALIGNED, None)?;

        let others = Trial::of(device, &spec(Op::Int8, 4))?.choices(ALIGNED)?;
        for invalid in
            [others[0].to_string(), stored.replace("turns=", "turns=9"), stored + " x", String::new()]
        {
            file["entries"][2]["choice"] = json!(invalid);
            fs::write(tuner.path(), file.to_string())?;
            ensure!(choice(&layer()?, 4)? == untuned, "{invalid:?} is used");
        }
        Ok(())
    });
}

fn a_winner_gives_way_to_tiles_that_fit_better(rig: &Rig) {
    in_empty_folder(rig, |device| {
        let layer = || Trial::of(device, &spec(Op::Int4, 512));
        let earlier = layer()?;
        let is_widest = |choice: &Choice| choice.product().tokens == 256;
        let stored = earlier.choices(ALIGNED)?.into_iter().rfind(is_widest).context("there is no choice")?;
        let (tuner, mut file) = planted(device)?;
        file["entries"][2]["m"] = json!(512);
        plant(&mut file, stored)?;
        fs::write(tuner.path(), file.to_string())?;
        let later = layer()?;
        for m in [500, 512] {
            ensure!(choice(&later, m)? == stored.to_string(), "the stored choice is not used at M = {m}");
        }
        ensure!(choice(&later, 300)? == choice(&earlier, 300)?, "300 tokens are padded to 512");
        Ok(())
    });
}

fn an_entry_for_a_changed_kernel_is_kept_but_not_used(rig: &Rig) {
    let warnings = in_empty_folder(rig, |device| {
        let current = || choice(&Trial::of(device, &spec(Op::Int4, 4))?, 4);
        let untuned = current()?;
        let (tuner, mut file) = planted(device)?;
        // Other kernels may have changed.
        file["kernels"] = json!("0123");
        fs::write(tuner.path(), file.to_string())?;
        ensure!(file["entries"][2]["choice"] == current()?, "the entry is not used");

        file["entries"][2]["kernel"] = json!("0123");
        fs::write(tuner.path(), file.to_string())?;
        ensure!(current()? == untuned, "the entry is still used");
        tune(&tuner.clone().max_m(2), &spec(Op::Int4, 1))?;
        ensure!(read(&tuner)?["entries"][2] == file["entries"][2], "the entry is lost");
        let retuned = tune(&tuner, &spec(Op::Int4, 1))?;
        ensure!(
            current()? == retuned[2].kernel && read(&tuner)?["entries"][3].is_null(),
            "it is not replaced"
        );
        Ok(())
    });
    let Some(warnings) = warnings else { return };
    let advice = "kept but not used; retune int4 with N = 192, K = 640, groups of 128, up to M = 4";
    assert!(warnings.len() == 1 && warnings[0].ends_with(advice), "{warnings:#?}");
}

/// Version 1 as the first release wrote it on the emulator. Every kernel has changed since.
fn a_released_file_keeps_every_entry(rig: &Rig) {
    const RELEASED: &str = include_str!("../data/tuning-version-1.json");
    let warnings = in_empty_folder(rig, |device| {
        let (tuner, released) = (Tuner::new(device)?.max_m(1), serde_json::from_str::<Value>(RELEASED)?);
        let entries = |file: &Value| file["entries"].as_array().cloned().unwrap_or_default();
        fs::create_dir_all(tuner.path().parent().context("it has no folder")?)?;
        fs::write(tuner.path(), RELEASED)?;
        tune(&tuner, &Spec::new(Op::Int8, [1, 8, 64], Data::Exact, 1))?;
        let kept = entries(&read(&tuner)?);
        ensure!(entries(&released).iter().all(|entry| kept.contains(entry)), "an entry is lost");

        // The keys mean what they did, so retuning the same layers replaces each entry.
        for op in [Op::Int4, Op::Int8, Op::Ternary, Op::Fp8, Op::Swiglu, Op::Sparse] {
            tune(&tuner.clone().max_m(2), &Spec::new(op, [1, 128, 512], Data::Exact, 1))?;
        }
        let retuned = entries(&read(&tuner)?);
        ensure!(
            retuned.len() == kept.len() && retuned.iter().all(|entry| entry["kernel"].is_string()),
            "{retuned:#?}"
        );
        Ok(())
    });
    let Some(warnings) = warnings else { return };
    for layer in
        ["another build", "gated fp8 with N = 128, K = 512, up to M = 2", "ternary with N = 128, K = 512"]
    {
        assert!(warnings[0].contains(layer), "{warnings:#?}");
    }
}

fn a_damaged_or_foreign_file_is_ignored_with_a_warning(rig: &Rig) {
    let warnings = in_empty_folder(rig, |device| {
        let current = || choice(&Trial::of(device, &spec(Op::Int4, 4))?, 4);
        let untuned = current()?;
        let (tuner, file) = planted(device)?;
        let with = |key: &str, value: Value| {
            let mut file = file.clone();
            file[key] = value;
            file.to_string()
        };
        let whole = file.to_string();
        let later_version = with("version", json!(2));
        let bad = [
            later_version.clone(),
            with("card", json!("another")),
            whole[..whole.len() - 9].to_owned(),
            with("entries", json!("\u{1b}[2J")),
            String::new(),
        ];
        for contents in bad {
            fs::write(tuner.path(), &contents)?;
            ensure!(current()? == untuned && current()? == untuned, "{contents:?} is used");
        }
        fs::write(tuner.path(), &later_version)?;
        tune(&tuner, &spec(Op::Int4, 1))?;
        ensure!(read(&tuner)?["version"] == 1, "tuning did not replace the file");
        ensure!(
            fs::read_to_string(tuner.path().with_extension("old"))? == later_version,
            "the old file is lost"
        );
        Ok(())
    });
    let Some(warnings) = warnings else { return };
    let causes = ["version 2", "another card", "damaged", "damaged", "damaged"];
    assert_eq!(warnings.len(), causes.len(), "each is given once: {warnings:#?}");
    for (warning, cause) in warnings.iter().zip(causes) {
        assert!(
            warning.contains(cause) && warning.contains(".json") && !warning.contains('\u{1b}'),
            "{warning}"
        );
    }
}

fn a_failure_leaves_the_file_alone(rig: &Rig) {
    in_empty_folder(rig, |device| {
        let (tuner, int8) = (Tuner::new(device)?.max_m(1), spec(Op::Int8, 1));
        tune(&tuner, &spec(Op::Int4, 1))?;
        let before = fs::read(tuner.path())?;
        let refusal =
            |tuner: Tuner| tune(&tuner, &int8).err().and_then(|error| error.downcast::<TuneError>().ok());
        for bad in [tuner.clone().max_m(0), tuner.clone().max_m(usize::MAX)] {
            ensure!(matches!(refusal(bad), Some(TuneError::Layer(_))), "a bad M is accepted");
        }
        let mixed = tuner.clone().types(lowbit::DType::F16, lowbit::DType::Bf16);
        ensure!(matches!(refusal(mixed), Some(TuneError::Layer(_))), "int8 gives a y of another type");
        // The new file cannot be made, as on a full disk.
        fs::create_dir(tuner.path().with_extension("partial"))?;
        ensure!(
            matches!(refusal(tuner.clone()), Some(TuneError::File { .. })),
            "a failed write is not reported"
        );
        ensure!(fs::read(tuner.path())? == before, "the file has changed");
        Ok(())
    });
}
