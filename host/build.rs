//! Embeds the PTX, and lets a dependent link on a machine with no CUDA.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(cuda)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    list_ptx(&out)?;
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let supported = env::var("CARGO_CFG_TARGET_OS")? == "linux" && ["x86_64", "aarch64"].contains(&&*arch);
    if supported && env::var_os("CARGO_FEATURE_CUDA").is_some() {
        println!("cargo::rustc-cfg=cuda");
        if !linker_has_libcuda(&arch) {
            supply_empty_libcuda(&out)?;
        }
    }
    Ok(())
}

/// Writes two tables, each sorted by entry name: the compressed PTX, and its fingerprints.
fn list_ptx(out: &Path) -> Result<()> {
    println!("cargo::rerun-if-env-changed=LOWBIT_PTX_DIR");
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let folder = package.join(env::var_os("LOWBIT_PTX_DIR").unwrap_or("ptx".into()));
    println!("cargo::rerun-if-changed={}", folder.display());
    let modules = modules_in(&folder)?;
    let embedded = |path: &Path| Ok(format!("include_bytes!({path:?})"));
    write_table(&out.join("ptx.rs"), &modules, embedded)?;
    write_table(&out.join("fingerprints.rs"), &modules, |path| {
        Ok(format!("\"{:.16x}\"", Sha256::digest(fs::read(path)?)))
    })?;

    // The published package has no probes, and no test to include this table.
    let probes = folder.join("probes");
    if probes.exists() {
        write_table(&out.join("probes.rs"), &modules_in(&probes)?, embedded)?;
    }
    Ok(())
}

/// Entry names and their files.
fn modules_in(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut modules = Vec::new();
    for file in fs::read_dir(folder).map_err(|e| format!("cannot list {}: {e}", folder.display()))? {
        let path = file?.path();
        if let Some(entry) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".ptx.xz")) {
            modules.push((entry.to_owned(), path));
        }
    }
    modules.sort();
    Ok(modules)
}

fn write_table(
    to: &Path,
    modules: &[(String, PathBuf)],
    value: impl Fn(&Path) -> Result<String>,
) -> Result<()> {
    let mut table = String::from("&[\n");
    for (entry, path) in modules {
        writeln!(table, "({entry:?}, {}),", value(path)?)?;
    }
    Ok(fs::write(to, table + "]")?)
}

/// Whether `-lcuda` finds a real library, in the system's folders or in those that cust adds.
fn linker_has_libcuda(arch: &str) -> bool {
    let mut folders: Vec<PathBuf> =
        vec!["/usr/lib".into(), "/usr/lib64".into(), format!("/usr/lib/{arch}-linux-gnu").into()];
    let mut toolkits: Vec<PathBuf> = vec!["/opt/cuda".into()];
    let local = fs::read_dir("/usr/local").into_iter().flatten().flatten();
    toolkits.extend(local.filter(|e| e.file_name().to_string_lossy().starts_with("cuda")).map(|e| e.path()));
    for (variable, list) in [("CUDA_LIBRARY_PATH", &mut toolkits), ("LIBRARY_PATH", &mut folders)] {
        println!("cargo::rerun-if-env-changed={variable}");
        list.extend(env::var_os(variable).iter().flat_map(env::split_paths));
    }
    for toolkit in toolkits {
        for lib in [toolkit.join("lib64"), toolkit.join(format!("targets/{arch}-linux/lib"))] {
            folders.extend([lib.join("stubs"), lib]);
        }
    }
    folders.iter().any(|folder| folder.join("libcuda.so").exists())
}

/// A dependent gets the published `find_cuda_helper`, which asks for `-lcuda`. We use no symbol of it.
fn supply_empty_libcuda(out: &Path) -> Result<()> {
    let folder = out.join("placeholder");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("libcuda.a"), "!<arch>\n")?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    Ok(())
}
