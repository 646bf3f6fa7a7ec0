//! What kind of GPU a device is.

use super::abi::{self, Handle, IpVersion, Status, Tagged};
use super::{LOADER, driver};
use crate::checker::{Code, output};
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in LOADER;
    fn zeDeviceGetProperties(gpu: Handle, out: Out<Tagged<Properties>>) -> Status;
    fn zeDevicePciGetPropertiesExt(gpu: Handle, out: Out<Tagged<PciProperties>>) -> Status;
    fn zeDeviceCanAccessPeer(gpu: Handle, peer: Handle, out: Out<u8>) -> Status;
}

/// Room for the fields of `ze_device_properties_t`, which start with a type, a vendor, an ID and flags.
type Properties = [u32; 128];
/// The fields of `ze_pci_ext_properties_t`, of which the first two words are the address.
type PciProperties = [u64; 4];

const INTEL: u32 = 0x8086;
const INTEGRATED: u32 = 1;
/// The architecture from which on Intel's driver maps no scratch page at unused addresses.
const XE2: u32 = 20;

/// Its properties, and its IP version if it is Intel's.
fn describe(gpu: Handle) -> Option<(Properties, u32)> {
    let mut version = Tagged::new(abi::IP_VERSION, IpVersion { number: 0 });
    let mut properties = Tagged::new(abi::DEVICE_PROPERTIES, [0; _]).followed_by(&raw mut version);
    // SAFETY: the handle is a GPU's, and both structures outlive the call.
    unsafe { zeDeviceGetProperties(gpu, Out::to(&mut properties)) }
        .result()
        .ok()?;
    Some((properties.fields, version.fields.number))
}

pub fn is_integrated(gpu: Handle) -> bool {
    describe(gpu).is_some_and(|(properties, _)| properties[3] & INTEGRATED != 0)
}

/// Whether a kernel's access to an unmapped address most likely goes unnoticed.
pub fn has_scratch_page(gpu: Handle) -> bool {
    describe(gpu).is_some_and(|(properties, version)| {
        properties[1] == INTEL && (1..XE2).contains(&(version >> 22))
    })
}

/// Whether a GPU on another card can reach this one's memory. The tiles of one card share its PCI address.
pub fn has_peer_on_other_card(gpu: Handle) -> bool {
    let card = |gpu| {
        let mut properties = Tagged::new(abi::PCI_PROPERTIES, [0; _]);
        // SAFETY: the handle is a GPU's.
        let status = unsafe { zeDevicePciGetPropertiesExt(gpu, Out::to(&mut properties)) };
        status
            .is_ok()
            .then(|| [properties.fields[0], properties.fields[1]])
    };
    // SAFETY: both handles are GPUs of one driver.
    let reaches = |peer| output(|out| unsafe { zeDeviceCanAccessPeer(peer, gpu, out) }) == Ok(1);
    driver::siblings(gpu)
        .into_iter()
        .any(|peer| card(peer) != card(gpu) && reaches(peer))
}
