//! Embeds the PTX, and lets a dependent link on a machine with no CUDA.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use lowbit_ptx_archive::{Listing, SUFFIX};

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

/// Writes two tables, each sorted by entry name: the kernels' archives, and their fingerprints.
fn list_ptx(out: &Path) -> Result<()> {
    println!("cargo::rerun-if-env-changed=LOWBIT_PTX_DIR");
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let folder = package.join(env::var_os("LOWBIT_PTX_DIR").unwrap_or("ptx".into()));
    println!("cargo::rerun-if-changed={}", folder.display());
    let kernels = Kernels::read(&folder)?;
    fs::write(out.join("ptx.rs"), kernels.archive_table()?)?;
    fs::write(out.join("fingerprints.rs"), kernels.fingerprint_table()?)?;

    // The published package has no probes, and no test to include this table.
    let probes = folder.join("probes");
    if probes.exists() {
        fs::write(out.join("probes.rs"), Kernels::read(&probes)?.archive_table()?)?;
    }
    Ok(())
}

/// What a folder's archives hold.
struct Kernels {
    archives: Vec<PathBuf>,
    /// Each with its archive's place in the list.
    by_name: BTreeMap<String, (usize, Listing)>,
}

impl Kernels {
    fn read(folder: &Path) -> Result<Self> {
        const REMEDY: &str = "run `cargo xtask build-ptx`";
        let files = fs::read_dir(folder).map_err(|e| format!("cannot list {}: {e}", folder.display()))?;
        let mut archives = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
        archives.retain(|path| path.to_string_lossy().ends_with(SUFFIX));
        archives.sort();
        let mut by_name = BTreeMap::new();
        for (place, path) in archives.iter().enumerate() {
            let listings = fs::read(path).and_then(|archive| lowbit_ptx_archive::list(&archive));
            for listing in listings.map_err(|e| format!("cannot read {} ({e}); {REMEDY}", path.display()))? {
                // A kernel has moved to another family, and only that one was built.
                if let Some((other, twin)) = by_name.insert(listing.name.clone(), (place, listing)) {
                    let (first, second) = (archives[other].display(), path.display());
                    return Err(format!("{first} and {second} both hold {}; {REMEDY}", twin.name).into());
                }
            }
        }
        Ok(Self { archives, by_name })
    }

    /// Rows of a name, an archive and a length. Each archive is a static, so that it is embedded only once.
    fn archive_table(&self) -> Result<String> {
        let mut table = String::from("{\n");
        for (place, path) in self.archives.iter().enumerate() {
            writeln!(table, "static ARCHIVE_{place}: &[u8] = include_bytes!({path:?});")?;
        }
        table += "&[\n";
        for (name, (place, listing)) in &self.by_name {
            writeln!(table, "({name:?}, ARCHIVE_{place}, {}),", listing.bytes)?;
        }
        Ok(table + "]}")
    }

    fn fingerprint_table(&self) -> Result<String> {
        let mut table = String::from("&[\n");
        for (name, (_, listing)) in &self.by_name {
            writeln!(table, "({name:?}, {:?}),", listing.fingerprint)?;
        }
        Ok(table + "]")
    }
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
