//! Fails when an `arch` function has no probe, or a probe has no case.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use lowbit_kernels::catalog::{Job, OTHERS};

/// The lines of code in a folder of the kernels' source.
fn code(folder: &str) -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernels-gpu/src").join(folder);
    let paths = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    // That file stands in for cuda_std under the second compiler, and `arch` exports none of its functions.
    let texts =
        paths.filter(|path| !path.ends_with("nvptx.rs")).map(|path| fs::read_to_string(path).unwrap());
    let code =
        |text: String| text.lines().map(|line| line.split("//").next().unwrap().into()).collect::<Vec<_>>();
    texts.flat_map(code).collect()
}

fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The functions that the lines define: directly, or as the leading arguments of a macro at the top level.
fn functions(lines: &[String]) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for (index, line) in lines.iter().enumerate() {
        if let Some(rest) = line.strip_prefix("pub fn ").or(line.strip_prefix("pub unsafe fn ")) {
            names.extend(identifiers(rest).next());
        } else if let Some((name, rest)) = line.split_once('!')
            && identifiers(name).next() == Some(name)
            && name != "macro_rules"
        {
            let mut rest = [rest].into_iter().chain(lines[index + 1..].iter().map(String::as_str));
            let arguments = rest.find(|text| identifiers(text).next().is_some()).unwrap();
            let leading = arguments.trim_start_matches([' ', '(', '{']).split(['(', '"']).next().unwrap();
            let found: Vec<&str> =
                identifiers(leading).filter(|word| !["f32", "i32"].contains(word)).collect();
            assert!(!found.is_empty(), "cannot tell what this defines: {line}");
            names.extend(found);
        }
    }
    names
}

#[test]
fn every_arch_function_has_a_probe() {
    let (arch, probes) = (code("arch/ptx"), code("conformance").join("\n"));
    let (functions, used) = (functions(&arch), identifiers(&probes).collect::<BTreeSet<_>>());
    // One from each way of defining a function shows that the source is still understood.
    for known in ["trap", "shuffle", "and_or", "store_shared_u32x4", "mma_i8", "wgmma_bf16"] {
        assert!(functions.contains(known), "{known} was not found in arch");
    }
    let missing: Vec<_> = functions.difference(&used).collect();
    assert!(
        missing.is_empty(),
        "add a probe to kernels-gpu/src/conformance, and a case here, for {missing:?}"
    );
}

#[test]
fn every_probe_has_a_case() {
    let launched: BTreeSet<&str> = crate::cases().map(|case| case.entry).collect();
    let probes = OTHERS.iter().filter(|other| other.job == Job::Probe).map(|other| other.name);
    assert_eq!(launched, probes.collect());
}
