/* Both the program that uses no GPU and, built with -shared, the library that does nothing. */
int main(void) { return 0; }
