//! The crate's imports run one way, as `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each of these may import only those after it.
const ORDER: [&str; 13] = [
    "tune",
    "harness",
    "moe",
    "linear",
    "quantized",
    "launch",
    "device",
    "tensor",
    "stream",
    "backend",
    "buffer",
    "gpu",
    "error",
];

/// A file, as the path of its module.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// Each file's code, without its comments and unit tests.
fn read_sources(folder: &Path, module: &[String], sources: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = if ["lib", "mod"].contains(&&*name) { module.to_vec() } else { [module, &[name]].concat() };
        if path.is_dir() {
            read_sources(&path, &own, sources);
        } else {
            let text = fs::read_to_string(path).unwrap();
            let code = text
                .lines()
                .take_while(|line| *line != "mod tests {")
                .map(|line| line.split("//").next().unwrap());
            sources.insert(own, Vec::from_iter(code).join("\n"));
        }
    }
}

/// A path counts as an import of the deepest file that it names. Every file imports its own children.
fn imports(sources: &BTreeMap<Module, String>) -> Imports {
    let of_file = |module: &Module, code: &str| {
        let words = code.split(|letter: char| !(letter.is_alphanumeric() || "_:".contains(letter)));
        let paths = words.filter_map(|word| match word.split_once("::")? {
            ("crate", rest) => Some((&module[..0], rest)),
            ("super", rest) => Some((&module[..module.len() - 1], rest)),
            _ => None,
        });
        let named = paths.map(|(base, rest)| {
            let mut path = [base, &Vec::from_iter(rest.split("::").map(str::to_owned))].concat();
            while !sources.contains_key(&path) {
                path.pop();
            }
            path
        });
        let children =
            sources.keys().filter(|child| child.split_last().is_some_and(|(_, parent)| parent == module));
        named.chain(children.cloned()).filter(|other| other != module).collect()
    };
    sources.iter().map(|(module, code)| (module.clone(), of_file(module, code))).collect()
}

fn the_crates_imports() -> Imports {
    let mut sources = BTreeMap::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    imports(&sources)
}

/// The files that lie on a circle, or import one that does.
fn tangled(mut imports: Imports) -> Vec<String> {
    loop {
        let is_leaf = |(_, theirs): &(&Module, &BTreeSet<Module>)| {
            !theirs.iter().any(|other| imports.contains_key(other))
        };
        match imports.iter().find(is_leaf).map(|(module, _)| module.clone()) {
            Some(leaf) => drop(imports.remove(&leaf)),
            None => return imports.keys().map(|module| module.join("::")).collect(),
        }
    }
}

#[test]
fn no_files_import_one_another_in_a_circle() {
    assert_eq!(tangled(the_crates_imports()), [""; 0]);
}

#[test]
fn imports_run_down_the_list() {
    let rank =
        |module: &Module| ORDER.iter().position(|name| module.first().is_some_and(|first| first == name));
    for (module, imported) in the_crates_imports().into_iter().filter(|(module, _)| !module.is_empty()) {
        assert!(rank(&module).is_some(), "{module:?} has no place in the list");
        for other in imported {
            assert!(rank(&other) >= rank(&module), "{module:?} imports {other:?}");
        }
    }
}

#[test]
fn a_circle_is_found() {
    let with_b = |code: &str| {
        let files = [("", ""), ("a", "use crate::b::B;"), ("b", ""), ("b c", code)];
        let sources =
            files.map(|(path, code)| (path.split_whitespace().map(str::to_owned).collect(), code.to_owned()));
        tangled(imports(&sources.into())).len()
    };
    assert_eq!(["", "use crate::a::A;", "super::f()", "use crate::{A, B};"].map(with_b), [0, 4, 4, 4]);
}
