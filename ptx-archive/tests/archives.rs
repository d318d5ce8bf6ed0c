//! What goes into an archive comes out, or else an error does.

use lowbit_ptx_archive::{Kernel, list, pack, unpack, unpack_all};

fn kernel(name: &str, text: &str) -> Kernel {
    Kernel { name: name.into(), fingerprint: format!("of-{name}"), text: text.into() }
}

#[test]
fn any_text_comes_back_byte_for_byte() {
    let kernels = [
        kernel("usual", ".reg .b32 %r<9>;\n$L2:\nld.u32 %r8, [%rd1+4];\nadd %r3, %r8, %r8;\n@%p1 bra $L2;\n"),
        kernel("empty", ""),
        kernel("like_codes", "%r+1 %r-1 %r1+1 %r1-1 %r1%r1 %%r1 %5 $5 %tid.x %clock64 %r1x2 %"),
        kernel("odd_numbers", "%r007 %r0 %r00 %r4294967295 %r0 %r4294967296 %é1 %r1é\r\n%r2"),
    ];
    let archive = pack(&kernels).unwrap();
    assert_eq!(unpack_all(&archive).unwrap(), kernels);
    assert_eq!(list(&archive).unwrap().len(), kernels.len());
    for (kernel, listing) in kernels.iter().zip(list(&archive).unwrap()) {
        assert_eq!((&listing.name, &listing.fingerprint), (&kernel.name, &kernel.fingerprint));
        assert_eq!(unpack(&archive, &kernel.name).unwrap(), kernel.text);
    }
    assert_eq!(unpack(&archive, "other").unwrap_err().to_string(), "it has no kernel named other");
}

#[test]
fn a_copy_with_other_register_numbers_takes_almost_no_room() {
    let from = |first: u32| {
        let line = |n: u32| format!("add.s32 %r{}, %r{};\n", first + n, first + n.pow(3) % 1009 % (n + 1));
        kernel(&format!("from_{first}"), &String::from_iter((0..1500).map(line)))
    };
    let [one, two] = [&[from(1)][..], &[from(1), from(4321)]].map(|kernels| pack(kernels).unwrap().len());
    assert!(two < one + one / 10, "one takes {one} bytes, and two take {two}");
}

#[test]
fn what_could_not_come_back_is_refused() {
    let refusal = |name, text| pack(&[kernel(name, text)]).unwrap_err().to_string();
    assert_eq!(refusal("a", "\0%r+1"), "a: PTX cannot hold a NUL");
    assert!(refusal("a b", "").contains("single words"));
}

#[test]
fn damage_anywhere_is_an_error() {
    let archive = pack(&[kernel("a", "mov %r1, %r2;\n"), kernel("b", "mov %r2, %r1;\n")]).unwrap();
    for at in 0..archive.len() {
        assert!(unpack(&archive[..at], "a").is_err(), "it was cut to {at} bytes");
        let mut damaged = archive.clone();
        damaged[at] ^= 0x10;
        assert!(unpack(&damaged, "a").is_err(), "byte {at} was changed");
    }
    let error = unpack(&archive.repeat(2), "a").unwrap_err();
    assert_eq!(error.to_string(), "its texts do not match its index");
}
