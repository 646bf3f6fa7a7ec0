//! What PyTorch's own kernels read. They cannot be rewritten, but the names and arguments of some tell it exactly.
//!
//! These are the reductions, and arithmetic and tests of equality on contiguous tensors. Casts, copies and `where` are left out,
//! as moving is not using. The layouts are those of `Reduce.cuh` and `CUDALoops.cuh`, and are the same from PyTorch 2.1 to 2.16.

use devsan_shadow::Span;
use smallvec::{SmallVec, smallvec};

/// As they are mangled, with their bytes. Integers are left out, as one can have the pattern of unwritten memory by chance.
const FLOATS: [(&str, u64); 4] = [
    ("f", 4),
    ("d", 8),
    ("N3c104HalfE", 2),
    ("N3c108BFloat16E", 2),
];
/// Those whose first type is that of all their tensors.
const OF_ONE_TYPE: [&str; 3] = [
    "15CUDAFunctor_add",
    "21CUDAFunctorOnSelf_add",
    "22CUDAFunctorOnOther_add",
];
/// Those with a type for each operand.
const OF_TWO_TYPES: [&str; 3] = ["13BinaryFunctor", "13AUnaryFunctor", "13BUnaryFunctor"];
/// An `int` and two of the template's types. A version with other parameters must not be misread.
const ELEMENTWISE_PARAMETERS: &str = "EviT0_T1_";

const MAX_DIMS: usize = 25;
/// The words of an `OffsetCalculator`: a count, three for the size of each dimension, and a stride for each of so many tensors.
const fn calculator_words(tensors: usize) -> usize {
    1 + MAX_DIMS * (3 + tensors)
}
/// The bytes of a `ReduceOp` from the pointers to its input and its output on.
const REDUCTION_TAIL: usize = 64;

/// A kernel that computes with every element of its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reader {
    family: Family,
    /// The bytes of each.
    pub element: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Family {
    /// It takes one `ReduceOp`.
    Reduction,
    /// It takes a count, a functor, and an array with the output and then the inputs.
    Elementwise,
}

#[derive(Clone, Copy)]
struct Dimension {
    size: u64,
    /// In bytes.
    stride: u64,
}

impl Reader {
    pub fn of(symbol: &str) -> Option<Self> {
        let (kernel, operation) = symbol.strip_prefix("_ZN2at6native")?.split_once("NS0_")?;
        let (operation, types) = operation.split_once('I')?;
        let (&(float, element), others) = FLOATS
            .iter()
            .find_map(|float| Some((float, types.strip_prefix(float.0)?)))?;
        // A class that comes again is mangled as a substitution.
        let is_repeated = others.starts_with(if float.len() == 1 { float } else { "S" });
        let is_uniform =
            OF_ONE_TYPE.contains(&operation) || OF_TWO_TYPES.contains(&operation) && is_repeated;
        let family = match kernel.split_once('I')?.0 {
            "13reduce_kernel" if operation == "8ReduceOp" => Family::Reduction,
            "29vectorized_elementwise_kernel"
                if is_uniform && symbol.ends_with(ELEMENTWISE_PARAMETERS) =>
            {
                Family::Elementwise
            }
            _ => return None,
        };
        Some(Self { family, element })
    }

    /// Where a launch's output starts, and the bytes that it surely reads. `count` is the start of its arguments, and `last` the last of them.
    pub fn operands(self, count: u32, last: &[u8]) -> Option<(u64, SmallVec<[Span; 2]>)> {
        fn pointers(bytes: &[u8]) -> impl Iterator<Item = u64> {
            bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes)
        }
        match self.family {
            Family::Reduction => {
                let (head, tail) = last.split_last_chunk::<REDUCTION_TAIL>()?;
                let mut pointers = pointers(tail);
                let input = Span::new(pointers.next()?, self.reduced_bytes(head)?);
                Some((pointers.next()?, smallvec![input]))
            }
            Family::Elementwise => {
                let (mut pointers, len) = (pointers(last), u64::from(count) * self.element);
                Some((
                    pointers.next()?,
                    pointers.map(|start| Span::new(start, len)).collect(),
                ))
            }
        }
    }

    /// As far as the input's first gap. `head` is what comes before the pointer to it.
    fn reduced_bytes(self, head: &[u8]) -> Option<u64> {
        // A word of padding may come before the pointer.
        let words = head.as_chunks().0;
        let mut dimensions = [words, words.split_last()?.1]
            .into_iter()
            .find_map(|words| {
                let (rest, kept) = words.split_last_chunk::<{ calculator_words(2) }>()?;
                let reduced = rest.last_chunk::<{ calculator_words(1) }>()?;
                let mut both = dimensions(reduced, 1)?;
                both.extend(dimensions(kept, 2)?);
                (!both.is_empty()).then_some(both)
            })?;
        dimensions.sort_unstable_by_key(|dimension| dimension.stride);
        let mut len = self.element;
        for Dimension { size, stride } in dimensions {
            if stride <= len {
                len = len.checked_add((size - 1) * stride)?;
            }
        }
        Some(len)
    }
}

/// Those of the last tensor of an `OffsetCalculator`. Each size comes with the constants for dividing by it, so a version
/// with another layout gives `None` and no false finding.
fn dimensions(calculator: &[[u8; 4]], tensors: usize) -> Option<SmallVec<[Dimension; 8]>> {
    let word = |at: usize| u64::from(u32::from_ne_bytes(calculator[at]));
    let dimension = |nth: usize| {
        let [size, multiplier, shift] = [1, 2, 3].map(|field| word(3 * nth + field));
        let power = size.next_power_of_two();
        let is_divider = shift == u64::from(power.ilog2())
            && multiplier == ((power - size) << 32).checked_div(size)? + 1;
        let stride = word(3 * MAX_DIMS + tensors * (nth + 1));
        is_divider.then_some(Dimension { size, stride })
    };
    let count = usize::try_from(word(0))
        .ok()
        .filter(|&count| count <= MAX_DIMS)?;
    (0..count).map(dimension).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kernels_that_compute_with_floats_of_one_type_are_readers() {
        let elementwise = |functor| {
            format!("_ZN2at6native29vectorized_elementwise_kernelILi4E{functor}EviT0_T1_")
        };
        for (functor, element) in [
            ("NS0_15CUDAFunctor_addIdEESt5arrayIPcLm3EEE", Some(8)),
            ("NS0_13BinaryFunctorIffbNS0_", Some(4)),
            ("NS0_13AUnaryFunctorIN3c108BFloat16ES4_S4_NS0_", Some(2)),
            ("NS0_13BinaryFunctorIfbfNS0_", None),
            ("NS0_13BinaryFunctorIN3c104HalfEbS4_NS0_", None),
            ("NS0_15CUDAFunctor_addIiEESt5arrayIPcLm3EEE", None),
            ("NS0_11FillFunctorIfEESt5arrayIPcLm1EEE", None),
            (
                "ZNS0_25bfloat16_copy_kernel_cudaERNS_18TensorIteratorBaseEEUlfE_",
                None,
            ),
        ] {
            assert_eq!(
                Reader::of(&elementwise(functor)).map(|it| it.element),
                element,
                "{functor}"
            );
        }
    }
}
