#include "textflag.h"
#include "fold_amd64.h"

// Z0 to Z3 hold one block that has the same remainder as all the blocks so far.
// AX is the sum, SI the source, DI the destination and CX the bytes left.

#define LOAD(a, b, c, d) \
	VMOVDQU64 (SI), a    \
	VMOVDQU64 64(SI), b  \
	VMOVDQU64 128(SI), c \
	VMOVDQU64 192(SI), d \
	ADDQ      $256, SI

#define STORE(a, b, c, d) \
	VMOVDQU64 a, (DI)    \
	VMOVDQU64 b, 64(DI)  \
	VMOVDQU64 c, 128(DI) \
	VMOVDQU64 d, 192(DI) \
	ADDQ      $256, DI

#define SKIP(a, b, c, d)

#define CARRY(folded, next) \
	VPCLMULQDQ $0x00, Z8, folded, Z9     \
	VPCLMULQDQ $0x11, Z8, folded, folded \
	VPTERNLOGQ $0x96, Z9, next, folded

// FOLD ends by summing the one block that is left, from the frame.
#define FOLD(keep) \
	VBROADCASTI32X4 ·foldFactors(SB), Z8 \
	LOAD(Z0, Z1, Z2, Z3)                 \
	keep(Z0, Z1, Z2, Z3)                 \
	NOTL            AX                   \
	VMOVD           AX, X9               \
	VPXORQ          Z9, Z0, Z0           \
	SUBQ            $256, CX             \
block:                                   \
	LOAD(Z4, Z5, Z6, Z7)                 \
	keep(Z4, Z5, Z6, Z7)                 \
	CARRY(Z0, Z4)                        \
	CARRY(Z1, Z5)                        \
	CARRY(Z2, Z6)                        \
	CARRY(Z3, Z7)                        \
	SUBQ            $256, CX             \
	JG              block                \
	MOVQ            SP, DI               \
	STORE(Z0, Z1, Z2, Z3)                \
	FINISH

// func fold512(sum uint32, src []byte) uint32
TEXT ·fold512(SB), NOSPLIT, $256-36
	MOVL sum+0(FP), AX
	MOVQ src_base+8(FP), SI
	MOVQ src_len+16(FP), CX
	FOLD(SKIP)
	MOVL AX, ret+32(FP)
	RET

// func foldCopy512(sum uint32, dst, src []byte) uint32
TEXT ·foldCopy512(SB), NOSPLIT, $256-60
	MOVL sum+0(FP), AX
	MOVQ dst_base+8(FP), DI
	MOVQ src_base+32(FP), SI
	MOVQ src_len+40(FP), CX
	FOLD(STORE)
	MOVL AX, ret+56(FP)
	RET
