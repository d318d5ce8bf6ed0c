//! Kernels on their way from an archive to the driver.

use lowbit::backend::fingerprint;
use lowbit::gpu::Gpu;

use crate::mock::{self, with_driver};

static PTX: &[(&str, &[u8], usize)] = include!(concat!(env!("OUT_DIR"), "/ptx.rs"));

#[test]
fn each_kernel_reaches_the_driver_and_has_the_fingerprint_in_its_archive() {
    with_driver("none", || {
        // The mock refuses PTX that does not define the entry.
        Gpu::cuda(0).unwrap().load(&Vec::from_iter(PTX.iter().map(|(name, ..)| *name))).unwrap();
        assert_eq!(mock::calls(c"cuLibraryLoad"), PTX.len());
        for (name, archive, _) in PTX {
            let listings = lowbit_ptx_archive::list(archive).unwrap();
            let listing = listings.iter().find(|listing| listing.name == *name).unwrap();
            assert_eq!(fingerprint(name), Some(&*listing.fingerprint));
        }
    });
}

#[test]
fn a_damaged_archive_is_an_error_and_never_reaches_the_driver() {
    with_driver("none", || {
        let (name, archive, _) = PTX[0];
        let error = Gpu::cuda(0).unwrap().kernel_from(name, &archive[..archive.len() - 1]).unwrap_err();
        assert!(error.to_string().starts_with(&format!("the PTX of {name} is damaged")), "{error}");
        assert_eq!(mock::calls(c"cuLibraryLoad"), 0);
    });
}
