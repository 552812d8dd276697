/* The one function of Windows 10 that safetensors needs and Debian's Wine lacks. */
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void *buffer, ULONG bytes);

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T bytes) { return SystemFunction036(buffer, bytes); }
